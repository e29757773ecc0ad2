# @package _global_
# A long run from nothing, for the softmax model alone.
defaults:
  - override /network: structured
  - override /model: softmax
  - override /tasks: broad
  - override /data: wine
training: {steps: 1400, requests_per_table: 20}
tasks:
  shapes:
    wide: {rows: 512, erased: 64}
    long: {rows: 1536, erased: 192}
