kinds: [uniform, class, region] # also group and influential
fraction: 0.1 # of the rows, in each request
count: ${oc.select:statistic.requests,60} # of each kind; 59 or more give a bound on future requests
links: 1 # above 1, each request arrives as a chain of so many parts
restandardize: false # whether the refit standardises the retained rows afresh
seed: ${oc.select:seed,0} # also picks the test rows
