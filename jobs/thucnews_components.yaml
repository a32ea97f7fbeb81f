# Table 7 of Zhou et al.: what each part of MSDF adds.
#   msdf ablate thucnews_components data.folder=FOLDER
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
ablation: {plan: components, split: test}
