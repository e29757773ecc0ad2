name: null # a packaged table
path: null # or a CSV, TSV, Parquet or Excel file, which takes precedence
target: null
id: null
offset: null
trials: null # makes the logistic and probit models binomial
features: null
categorical: []
missing: refuse # or drop, or level
standardize: true
prior_scale: 1.0
test_fraction: 0.2
