# A search for a GPU cluster: MSDF on BERT-base and all of AG News, one GPU a trial, as many at once as there are GPUs.
# For your own data, set data.train.
data: {train: fancyzhx/ag_news}
model: {encoder: google-bert/bert-base-uncased}
train: {epochs: 2, batch_size: 64}
search: {trials: 40, confirm_top: 3}
resources: {gpus_per_worker: 1}
