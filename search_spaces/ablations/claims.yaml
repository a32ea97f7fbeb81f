# The papers' claims in one plan: MSDF against the plain head, without each of its parts, and attention pooling.
common: {model.linear_probe: false}
msdf: {model.arch: msdf}
cls: {model.arch: cls}
attention_pool: {model.arch: attention_pool}
no_gate: {model.arch: msdf, model.afm: none}
no_vcdm: {model.arch: msdf, model.branches: bmha}
no_bmha: {model.arch: msdf, model.branches: vcdm}
fixed_fusion: {model.arch: msdf, model.fusion: fixed}
