# The number of rows and the prior.
rung: none
