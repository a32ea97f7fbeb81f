# Lyu et al.'s attention pooling. Use it with model.arch=attention_pool.
train.lr: {low: 0.4, high: 5, log: true, relative: true}
train.head_lr: {low: 0.3, high: 4, log: true, relative: true}
model.hidden_dim: [64, 128, 256, 512, 1024]
model.alpha: {low: 0.0, high: 1.0}
model.pool_over: [tokens, attended]
model.dropout: {low: 0.0, high: 0.5}
train.max_length: {coverage: [0.6, 0.9, 0.99]}
