"""Tiny encoders of each family with random weights, saved as folders, so that no test needs the hub."""

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.samples import WORDS

SIZE = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 64}
FAMILIES = {
    "bert": SIZE,
    "roberta": SIZE,
    "xlm-roberta": SIZE,
    "distilbert": {"dim": 32, "n_layers": 4, "n_heads": 4, "hidden_dim": 64},
    "modernbert": SIZE | {"local_attention": 128, "cls_token_id": 0, "sep_token_id": 2},
    "electra": SIZE | {"embedding_size": 16},
    "mpnet": SIZE,  # cannot be packed
}
DEBERTA_V3 = {
    "relative_attention": True,
    "position_buckets": 8,
    "pos_att_type": ["p2c", "c2p"],
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "position_biased_input": False,
}


def save_encoder(folder, family="bert", **changes):
    letters = [prefix + letter for prefix in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz0123456789.,!?"]
    vocabulary = {token: index for index, token in enumerate(["[CLS]", "[PAD]", "[SEP]", "[UNK]", *letters, *WORDS])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk")}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    shared = {"vocab_size": len(vocabulary), "max_position_embeddings": 256, "initializer_range": 0.1}
    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **shared | ids | FAMILIES.get(family, SIZE) | changes)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def save_decoder(folder, family):
    save_encoder(folder, family, num_key_value_heads=2, head_dim=8, **{"vocab_size": 257} if family == "qwen2" else {})
    if family == "qwen2":  # Transformers gives it its own tokenizer, whatever the folder names
        tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
        transformers.Qwen2Tokenizer({token: at for at, token in enumerate(tokens)}, []).save_pretrained(folder)
        return str(folder)
    wrapper = transformers.PreTrainedTokenizerFast.from_pretrained(folder, eos_token="[SEP]")
    wrapper.backend_tokenizer.post_processor = None
    wrapper.save_pretrained(folder)
    return str(folder)
