# The search that `msdf tune` runs when it is given nothing. Its messages are model-written and model-labelled.
data: {train: data/support_messages.csv, validation_share: 0.2, test_share: 0.2}
model: {encoder: sentence-transformers/all-MiniLM-L6-v2}
train: {epochs: 4, batch_size: 16}
search: {trials: 16}
