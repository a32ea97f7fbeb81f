# Which head? Rates are multiples of each architecture's own recipe, and a key applies to the heads that have it.
model.arch: [msdf, cls, attention_pool, cnn, bigru_cnn, rcnn, dpcnn, lstm, transformer, gat]
train.lr: {low: 0.4, high: 5, log: true, relative: true}
train.head_lr: {low: 0.3, high: 4, log: true, relative: true}
model.dropout: {low: 0.0, high: 0.5}
model.hidden_dim: [128, 512]
model.filters: [64, 128, 256]
