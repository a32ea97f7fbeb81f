# The rivals in Tables 3 to 5 of Zhou et al. and Table 1 of Lyu et al., each with its own recipe.
# KBERT-CNN and TextCNN-RoBERTa do not fit every encoder and language, so they are in chinese_baselines.yaml alone.
common: {model.linear_probe: false}
msdf: {model.arch: msdf}
cls: {model.arch: cls}
attention_pool: {model.arch: attention_pool}
cnn: {model.arch: cnn}
bigru_cnn: {model.arch: bigru_cnn}
rcnn: {model.arch: rcnn}
dpcnn: {model.arch: dpcnn}
lstm: {model.arch: lstm}
transformer: {model.arch: transformer}
gat: {model.arch: gat}
