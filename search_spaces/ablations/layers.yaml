# Table 6 of Zhou et al.: which of the encoder's layers the head reads. Needs an encoder of four layers or more.
common: {model.linear_probe: false}
last: {model.layers: last}
second_to_last: {model.layers: second_to_last}
sum_all: {model.layers: sum_all}
sum_last_four: {model.layers: sum_last_four}
concat_last_four: {model.layers: concat_last_four}
