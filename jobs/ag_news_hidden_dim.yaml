# Lyu et al.'s sweep of the pooling width, judged by AUC as theirs is.
# The paper names neither its encoder nor its training settings, so these are BERT-base and the default recipes.
#   msdf ablate ag_news_hidden_dim [data.train=FOLDER]
data: {train: fancyzhx/ag_news}
model: {arch: attention_pool, encoder: google-bert/bert-base-uncased}
ablation: {plan: hidden_dim, metric: auc, split: test}
