# Every kind of likelihood but gamma and ordinal, which are kept out to measure transfer.
defaults: [simulated, _self_]
restandardized_share: 0.7
added_share: 0.15
drained_share: 0.6
shapes: # the costly ones first, so that the threads finish together
  wide: {model: random, parameters: 128, rows: 1536, erased: 160, batch: 1, every: 3}
  medium: {model: logistic, parameters: 64, rows: 2048, erased: 224, batch: 2}
  chain: {model: random, parameters: 14, rows: 384, erased: 24, batch: 5, links: 4}
  long: {model: random, parameters: 12, rows: 2048, erased: 256, batch: 4}
  random: {model: random, parameters: 30, rows: 512, erased: 64, batch: 6}
  logistic: {model: logistic, parameters: 20, rows: 512, erased: 80, batch: 10}
  softmax: {model: softmax, parameters: 45, rows: 256, erased: 32, batch: 3, classes: 3}
  linear: {model: linear, parameters: 20, rows: 512, erased: 64, batch: 4}
  student_t: {model: student_t, parameters: 14, rows: 256, erased: 32, batch: 4, every: 2}
  negative_binomial: {model: negative_binomial, parameters: 12, rows: 256, erased: 32, batch: 4, every: 2}
  centred: {model: centred, parameters: 24, rows: 256, erased: 32, batch: 3, every: 2}
  noncentred: {model: noncentred, parameters: 32, rows: 256, erased: 32, batch: 3, every: 2}
  centred_normal: {model: centred_normal, parameters: 24, rows: 256, erased: 32, batch: 2, every: 2}
  noncentred_normal: {model: noncentred_normal, parameters: 48, rows: 384, erased: 48, batch: 2, every: 2}
