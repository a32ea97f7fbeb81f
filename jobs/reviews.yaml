# Table 5 of Zhou et al.: MSDF against its rivals on binary reviews, split 6:2:2.
# The paper does not name its corpus; waimai_10k has its size and shape.
#   msdf ablate reviews data.train=FILE
data: {train: waimai_10k.csv, validation_share: 0.2, test_share: 0.2}
model: {encoder: google-bert/bert-base-chinese, dropout: 0.4, num_heads: 8, fusion_init: 0.6, kept_features: 33, linear_probe: false}
train:
  lr: 1e-5
  head_lr: 1e-5
  fusion_lr: 1e-5
  schedule: constant
  warmup: 0
  batch_size: 64
  epochs: 16
  max_length: 138
search: {metric: accuracy}
ablation: {plan: chinese_baselines, same_recipe: true, split: test}
