# Table 7 of Zhou et al., and a fixed fusion weight: only that shows what learning the weight adds.
common: {model.arch: msdf, model.linear_probe: false}
msdf: {}
dcu: {model.branches: vcdm, model.afm: none}
vcdm: {model.branches: vcdm}
bmha: {model.branches: bmha}
sum_fusion: {model.fusion: sum}
fixed_fusion: {model.fusion: fixed}
