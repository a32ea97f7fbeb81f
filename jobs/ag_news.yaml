# Table 1 of Lyu et al.: attention pooling against BERT and three models trained from scratch.
# The paper names neither its encoder nor its training settings, so these are BERT-base and the default recipes.
#   msdf ablate ag_news [data.train=FOLDER]
data: {train: fancyzhx/ag_news}
model: {arch: attention_pool, encoder: google-bert/bert-base-uncased}
ablation:
  split: test
  plan:
    attention_pool: {}
    bert: {model.arch: cls}
    lstm: {model.arch: lstm}
    transformer: {model.arch: transformer}
    gat: {model.arch: gat}
