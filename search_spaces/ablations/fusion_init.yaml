# Where the fusion weight starts. The paper's 0.6 is the reference.
common: {model.arch: msdf, model.linear_probe: false}
sweep:
  model.fusion_init: [0.6, 0.1, 0.3, 0.5, 0.7, 0.9]
