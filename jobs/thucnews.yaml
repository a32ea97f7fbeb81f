# Table 3 of Zhou et al.: MSDF against its rivals on THUCNews titles.
#   msdf ablate thucnews data.folder=FOLDER
data: {folder: data/thucnews, train: train.txt, validation: dev.txt, test: test.txt, label_names: class.txt}
model: {encoder: google-bert/bert-base-chinese, dropout: 0.5, num_heads: 12, fusion_init: 0.6, kept_features: 33, linear_probe: false}
train:
  lr: 1e-5
  head_lr: 1e-5
  fusion_lr: 1e-5
  schedule: constant
  warmup: 0
  batch_size: 64
  epochs: 16
  max_length: 38
search: {metric: accuracy}
ablation: {plan: chinese_baselines, same_recipe: true, split: test}
