# Also the posterior precision, but no mean.
rung: curvature
