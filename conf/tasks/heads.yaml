# For experiment=wide: simulated embeddings and tables.
defaults: [simulated, _self_]
shapes:
  wide: {model: logistic, parameters: 500, rows: 20000, erased: 4000, batch: 24}
  medium: {model: logistic, parameters: 100, rows: 20000, erased: 4000, batch: 24}
  chain: null
  long: null
  three: {model: softmax, classes: 3, parameters: 400, rows: 12000, erased: 2400, batch: 16}
  six: {model: softmax, classes: 6, parameters: 600, rows: 12000, erased: 2400, batch: 16}
  ten: {model: softmax, classes: 10, parameters: 1500, rows: 16000, erased: 3200, batch: 16}
