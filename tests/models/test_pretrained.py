"""Which encoders are taken, what is said of the others, and how long texts are tokenized."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

import msdf
from msdf.config.schema import ModelConfig
from msdf.models.encoder import Encoder
from msdf.models.packing import Layout
from msdf.models.pretrained import EncoderSpec, load_weights, open_encoder
from msdf.models.token_arrays import tokenize
from tests.support.encoders import DEBERTA_V3, save_encoder
from tests.support.samples import WORDS, sample_rows, write_rows

GEMMA = {"head_dim": 8, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt2", {}), ("mistral", {"num_key_value_heads": 2}), ("gemma3_text", GEMMA), ("bert", {"is_decoder": True})],
)
def test_a_decoder_is_refused_whatever_its_tokenizer_adds(quick, tmp_path, family, changes):
    folder = save_encoder(tmp_path, family, **changes)
    Path(folder, "model.safetensors").unlink()  # it is known before its weights are fetched
    with pytest.raises(msdf.UserError, match="is a decoder"):
        msdf.check(*quick, f"model.encoder={folder}")


@pytest.mark.parametrize(
    ("family", "changes"), [("gemma3_text", GEMMA | {"use_bidirectional_attention": True}), ("electra", {})]
)
def test_a_model_that_reads_both_ways_is_taken_whatever_its_family(quick, tmp_path, family, changes):
    assert msdf.check(*quick, f"model.encoder={save_encoder(tmp_path, family, **changes)}")["trials"]


def test_xlnet_is_refused_for_its_special_tokens_and_not_for_its_length(quick, tmp_path):
    folder = save_encoder(tmp_path)
    transformers.XLNetConfig(vocab_size=200, d_model=32, n_layer=1, n_head=4, d_inner=32).save_pretrained(folder)
    assert msdf.check(*quick, f"model.encoder={folder}", "train.max_length=4000")["tokens"]["max_length"] == 4000
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.post_processor = processors.TemplateProcessing("$A [SEP] [CLS]", None, [("[SEP]", 2), ("[CLS]", 0)])
    tokenizer.save(f"{folder}/tokenizer.json")
    with pytest.raises(msdf.UserError, match="puts 0 before and 2 after"):
        msdf.check(*quick, f"model.encoder={folder}")


def with_tokenizer(folder, name):
    Path(save_encoder(folder), "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
    return f"model.encoder={folder}"


def test_a_tokenizer_that_exists_only_in_python_is_named(quick, tmp_path):
    with pytest.raises(msdf.UserError, match="CanineTokenizer, exists only in Python"):
        msdf.check(*quick, with_tokenizer(tmp_path, "CanineTokenizer"))


def test_deberta_v3_loads_from_its_sentencepiece_file_and_gives_the_plain_models_vectors(tmp_path):
    texts, special = [text for text, _ in sample_rows(200)], ("pad", "bos", "eos", "unk")
    save_encoder(tmp_path, "deberta-v2", pad_token_id=0, **DEBERTA_V3)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).unlink()
    pieces = {f"{name}_piece": f"[{word}]" for name, word in zip(special, ("PAD", "CLS", "SEP", "UNK"), strict=True)}
    pieces |= {f"{name}_id": place for place, name in enumerate(special)}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=tmp_path / "spm", vocab_size=50, minloglevel=2, **pieces
    )
    opened = open_encoder(choice := ModelConfig(encoder=str(tmp_path)))
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "spm.model"))
    rows = [[1, *own.encode(text), 2] for text in texts[:5]]
    ids, lengths = tokenize(opened.tokenizer, texts, 200).take(np.arange(5), 200)
    assert ids.tolist() == [token for row in rows for token in row]
    ours = Encoder(EncoderSpec(opened.spec.config, 0, load_weights(opened)[0]), choice, packed=True).eval()
    plain = transformers.AutoModel.from_pretrained(tmp_path).eval()
    expected = torch.cat([plain(torch.tensor([row]))[0][0] for row in rows])
    found = ours(torch.from_numpy(ids), Layout(lengths, torch.device("cpu")), False).packed
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


def test_check_gives_lengths_before_the_cut(encoder, tmp_path):
    draw = random.Random(0)
    sizes = [40_000] * 3 + [300] * 20 + [254] * 20 + [10] * 17
    rows = [(" ".join(draw.choices(WORDS, k=size)), "ab"[row % 2]) for row, size in enumerate(sizes)]
    held_out = write_rows(tmp_path / "validation.csv", [("rain", "a"), ("snow", "b")])
    job = [f"model.encoder={encoder}", f"data.validation={held_out}", "data.test_share=0"]
    tokens = msdf.check(*job, f"data.train={write_rows(tmp_path / 'train.csv', rows)}")["tokens"]
    assert tokens == {"median": 256, "p95": 302, "max": 40_002, "estimated": [], "max_length": 256, "cut": 23 / 60}

    rows = [(" ".join(draw.choices(WORDS, k=40_000)), "ab"[row % 2]) for row in range(60)]
    tokens = msdf.check(*job, f"data.train={write_rows(tmp_path / 'train.csv', rows)}")["tokens"]
    assert tokens["estimated"] and [tokens["median"], tokens["max"]] == pytest.approx([40_002] * 2, rel=0.05)


class Counting:
    def __init__(self, tokenizer):
        vars(self).update(tokenizer=tokenizer, characters=0)

    def __getattr__(self, name):
        return getattr(self.tokenizer, name)

    def encode_batch_fast(self, texts):
        self.characters += sum(map(len, texts))
        return self.tokenizer.encode_batch_fast(texts)


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_reading_only_a_texts_opening_gives_the_tokens_of_the_whole(encoder, kind):
    draw, pieces = random.Random(1), [*WORDS, " ", " ", " ", "\n", ",", "雨", "é", "x" * 99, "y" * 150, " " * 3000]
    texts = ["".join(draw.choices(pieces, k=draw.choice([0, 5, 200, 2000]))) for _ in range(40)]
    tokenizer = Tokenizer.from_file(f"{encoder}/tokenizer.json")
    if kind != "wordpiece":
        ends, tokenizer = tokenizer.post_processor, Tokenizer(models.BPE() if kind == "bpe" else models.Unigram())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel() if kind == "bpe" else pre_tokenizers.Metaspace()
        trainer = trainers.BpeTrainer if kind == "bpe" else trainers.UnigramTrainer
        tokenizer.train_from_iterator([" ".join(pieces)] * 3, trainer(vocab_size=120, show_progress=False))
        tokenizer.post_processor = ends
    whole = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    for limit in (3, 40, 256):
        tokens = tokenize(tokenizer, texts, limit)
        found = [part.tolist() for part in np.split(tokens.ids, tokens.offsets[1:-1])]
        assert found == [ids[:-1][: limit - 1] + ids[-1:] for ids in whole]

    tokenize(counting := Counting(tokenizer), ["rain and snow " * 20_000], 256)
    assert counting.characters < 15_000
