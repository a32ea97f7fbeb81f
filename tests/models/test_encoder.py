"""The fast path against the library's own padded model."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers

from msdf.config.schema import ModelConfig
from msdf.errors import UserError
from msdf.models.classifier import Classifier
from msdf.models.encoder import _gpu_filler
from msdf.models.packing import Layout, Tokens
from msdf.models.pretrained import load_weights, open_encoder
from msdf.models.token_arrays import tokenize
from tests.support.encoders import FAMILIES, save_encoder

LENGTHS = np.array([9, 200, 2, 3, 140, 9, 57, 31])  # beyond ModernBERT's window, and in no order


def batch(vocabulary_size, lengths=LENGTHS):
    return np.random.default_rng(0).integers(4, vocabulary_size - 5, lengths.sum())


def fast_model(folder, **settings):
    choice = ModelConfig(encoder=folder, **settings)
    encoder = open_encoder(choice)
    weights, key = load_weights(encoder)
    ids = batch(encoder.spec.vocabulary_size)
    used = np.union1d(ids, [1])
    spec = dataclasses.replace(encoder.spec, weights=weights | {key: weights[key][used]}, tokens_in_use=used)
    return Classifier(spec, choice, 3, packed=True).eval(), ids, used, key


def plain_layers(plain, ids):
    layout = Layout(LENGTHS, torch.device("cpu"))
    padded = torch.nn.utils.rnn.pad_sequence(torch.tensor(ids).split(LENGTHS.tolist()), True, 1)
    output = plain(padded, attention_mask=(padded != 1).long(), output_hidden_states=True)
    norm = getattr(plain, "final_norm", lambda hidden: hidden)
    return layout, [
        hidden[padded != 1] for hidden in [*map(norm, output.hidden_states[1:-1]), output.last_hidden_state]
    ]


@pytest.mark.parametrize("arch", ["msdf", "cls"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_are_the_plain_models(encoder_of, family, arch):
    model, ids, used, embeddings = fast_model(encoder_of(family), arch=arch)
    assert model.encoder.packed == (family != "mpnet")
    plain = transformers.AutoModel.from_pretrained(encoder_of(family), attn_implementation="eager")
    layout, layers = plain_layers(plain, ids)
    expected, logits = model.head(Tokens(layers[-1], layout)), model(ids, LENGTHS)
    torch.testing.assert_close(logits, expected, atol=2e-5, rtol=1e-4)

    direction = torch.randn_like(logits)
    for result in (logits, expected):
        (result * direction).sum().backward()
    theirs = dict(plain.named_parameters())
    for name, parameter in model.encoder.model.named_parameters():
        wanted = theirs[name].grad[used] if name == embeddings else theirs[name].grad
        torch.testing.assert_close(
            parameter.grad, wanted, atol=5e-5, rtol=1e-3, msg=lambda text, name=name: name + text
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_each_choice_of_layers(encoder_of, family):
    plain = transformers.AutoModel.from_pretrained(encoder_of(family))
    for choice, combine in {
        "second_to_last": lambda layers: layers[-2],
        "sum_all": sum,
        "sum_last_four": lambda layers: sum(layers[-4:]),
        "concat_last_four": lambda layers: torch.cat(layers[-4:], 1),
    }.items():
        model, ids, *_ = fast_model(encoder_of(family), layers=choice)
        layout, layers = plain_layers(plain, ids)
        tokens = model.encoder(torch.tensor(ids), layout, first_token_only=False)
        torch.testing.assert_close(tokens.packed, combine(layers), atol=1e-4, rtol=1e-4)
        assert model.encoder.depth == (3 if choice == "second_to_last" else 4)


def test_a_cut_is_the_tokenizers_own_truncation(encoder):
    texts = ["", "apple", "rain and snow under the old big melon", "a [SEP] typed"]
    tokenizer = open_encoder(ModelConfig(encoder=encoder)).tokenizer
    whole = tokenize(tokenizer, texts, 256)
    assert (whole.ids == 2).sum() == len(texts)
    for max_length in (3, 5, 100):
        ids, lengths = whole.take(np.array([2, 0, 1]), max_length)
        expected = transformers.AutoTokenizer.from_pretrained(encoder)(texts, truncation=True, max_length=max_length)
        assert [part.tolist() for part in np.split(ids, np.cumsum(lengths)[:-1])] == [
            expected["input_ids"][row] for row in (2, 0, 1)
        ]


def test_roberta_loses_two_positions(encoder_of):
    assert open_encoder(ModelConfig(encoder=encoder_of("roberta"))).max_length == 254


def test_a_folder_that_is_no_encoder_is_refused(tmp_path):
    with pytest.raises(UserError, match="is not a model folder"):
        open_encoder(ModelConfig(encoder=str(tmp_path)))


def test_missing_weights_are_refused(tmp_path):
    folder = save_encoder(tmp_path)
    config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=5)
    config.save_pretrained(folder)
    with pytest.raises(UserError, match="lacks 16 of its weights"):
        load_weights(open_encoder(ModelConfig(encoder=folder)))


def test_an_encoders_own_code_is_not_run_unasked(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "odd", "auto_map": {"AutoConfig": "odd.OddConfig"}}')
    (tmp_path / "odd.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="trust_remote_code=true"):
        open_encoder(ModelConfig(encoder=str(tmp_path)))
    assert not (tmp_path / "ran").exists()


def test_an_embedding_that_scales_its_rows_still_does(tmp_path):
    folder = save_encoder(tmp_path, "gemma3_text", head_dim=8, num_key_value_heads=2, use_bidirectional_attention=True)
    model, ids, *_ = fast_model(folder)
    layout, layers = plain_layers(transformers.AutoModel.from_pretrained(folder), ids)
    torch.testing.assert_close(model.encoder(torch.tensor(ids), layout, False).packed, layers[-1], atol=1e-4, rtol=1e-4)


def test_gpu_filler_leaves_few_shapes_and_wastes_little():
    shapes = {}
    for tokens in range(1, 40_000):
        filler = _gpu_filler(tokens)
        assert filler.min() >= 1 and filler.max() <= 128 and filler.sum() <= max(130, 0.065 * tokens)
        shapes.setdefault(tokens.bit_length(), set()).add((tokens + filler.sum(), len(filler)))
    assert max(map(len, shapes.values())) <= 17
