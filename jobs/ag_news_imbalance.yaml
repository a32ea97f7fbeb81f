# Lyu et al.'s class ratios and the remedies that they name, judged by recall as theirs are.
# The paper names neither its encoder nor its training settings, so these are BERT-base and the default recipes.
#   msdf ablate ag_news_imbalance [data.train=FOLDER]
data: {train: fancyzhx/ag_news}
model: {arch: attention_pool, encoder: google-bert/bert-base-uncased}
ablation: {plan: imbalance, metric: macro_recall, split: test}
