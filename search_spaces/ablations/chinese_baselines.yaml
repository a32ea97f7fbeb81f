# Tables 3 to 5 of Zhou et al., row for row. The paper does not name its RoBERTa; this Chinese one is our guess.
common: {model.linear_probe: false}
msdf: {model.arch: msdf}
kbert_cnn: {model.arch: cnn, model.layers: concat_last_four}
bert_cnn: {model.arch: cnn}
bert_bigru_textcnn: {model.arch: bigru_cnn}
bert_rcnn: {model.arch: rcnn}
bert_dpcnn: {model.arch: dpcnn}
textcnn_roberta: {model.arch: cnn, model.encoder: hfl/chinese-roberta-wwm-ext}
