# A second stage bends the unlearned Gaussian towards the exact posterior. It needs statistic=cubic.
name: flow
width: 64
depth: 3
draws: 32 # for each task's EUBO, in antithetic pairs
masked_share: 0.3 # of tasks whose third derivative gets noise, as a stored model's does
