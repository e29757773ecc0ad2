# Also the posterior mean.
rung: gaussian
