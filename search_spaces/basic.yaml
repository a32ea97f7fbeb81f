# The keys that every architecture has.
train.lr: {low: 0.4, high: 5, log: true, relative: true}
train.head_lr: {low: 0.3, high: 4, log: true, relative: true}
model.dropout: {low: 0.0, high: 0.5}
train.max_length: {coverage: [0.6, 0.9, 0.99]}
