# MSDF's own settings and the learning rates. docs/search.md explains the forms.
train.lr: {low: 0.4, high: 5, log: true, relative: true}
train.head_lr: {low: 0.3, high: 4, log: true, relative: true}
train.fusion_lr: {low: 1, high: 100, log: true, relative: true, when: {model.fusion: learned, model.branches: both}}
model.fusion_init: {low: 0.1, high: 0.9, when: {model.fusion: [learned, fixed], model.branches: both}}
model.dropout: {low: 0.1, high: 0.5}
model.num_heads: {choices: [1, 2, 4, 8, 12, 16], when: {model.branches: [both, bmha]}}
train.max_length: {coverage: [0.6, 0.9, 0.99]}
