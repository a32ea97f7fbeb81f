"""An encoder of bert-base's shape that learns like BERT-tiny, for a machine that cannot fetch the real one.

Six copies of BERT-tiny lie side by side, and ten more layers start close to the identity.
"""

from pathlib import Path

import torch
import transformers


def widen(tiny: str, folder: Path) -> str:
    small = transformers.BertModel.from_pretrained(tiny, add_pooling_layer=False)
    torch.manual_seed(0)
    large = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
    copies, known = large.config.hidden_size // small.config.hidden_size, small.state_dict()
    for name, weight in large.state_dict().items():
        if name not in known:
            weight *= 0.01 if name.endswith("output.dense.weight") else 1
        elif weight.dim() == 2 and name.startswith("encoder."):
            weight.copy_(torch.block_diag(*[known[name]] * copies))
        else:
            weight.copy_(known[name].tile(copies))
    large.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny).save_pretrained(folder)
    return str(folder)
