# Table 6 of Zhou et al.: which of the encoder's layers MSDF reads.
#   msdf ablate thucnews_layers data.folder=FOLDER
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
ablation: {plan: layers, split: test}
