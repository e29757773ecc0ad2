# Tables under the default prior of avu.fit, and requests that also drain a small category.
defaults: [thorough, _self_]
default_prior_share: 0.85
raw_share: 0.15
restandardized_share: 0.95
kinds: [uniform, class, region, uniform, class, region, group, influential, category]
