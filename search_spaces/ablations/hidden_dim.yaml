# Lyu et al.'s sweep of the pooling width. They report the best AUC at 512, the reference here.
common: {model.arch: attention_pool, model.linear_probe: false}
sweep:
  model.hidden_dim: [512, 64, 128, 256, 1024]
