# Subsets of a table that you name. It must not be the table that is evaluated.
defaults:
  - simulated
  - /data@reference: table
  - _self_
