# Table 4 of Zhou et al.: MSDF against its rivals on Toutiao titles, split 90:5:5, with 270,000 training rows at most.
#   msdf ablate toutiao data.train=FILE
data:
  train: toutiao_cat_data.txt
  separator: _!_
  text: 3
  label: 2
  validation_share: 0.05
  test_share: 0.05
  max_rows: 270000
model: {encoder: google-bert/bert-base-chinese, dropout: 0.5, num_heads: 12, fusion_init: 0.6, kept_features: 33, linear_probe: false}
train:
  lr: 1e-5
  head_lr: 1e-5
  fusion_lr: 1e-5
  schedule: constant
  warmup: 0
  batch_size: 64
  epochs: 16
  max_length: 40
search: {metric: accuracy}
ablation: {plan: chinese_baselines, same_recipe: true, split: test}
