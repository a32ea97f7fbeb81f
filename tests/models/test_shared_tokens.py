import json
import random

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import msdf
from msdf import api
from msdf.config.schema import ModelConfig
from msdf.marks import PAIR_MARK
from msdf.models.encoder import Encoder
from msdf.models.packing import Layout
from msdf.models.pretrained import EncoderSpec, load_weights, open_encoder
from msdf.models.shared_tokens import MARKS
from msdf.models.token_arrays import has_segments, tokenize_pairs
from tests.models.test_pairs import pairs
from tests.support.encoders import FAMILIES, save_decoder
from tests.support.plans import plan_of
from tests.support.samples import WORDS


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("family", [*FAMILIES, "llama"])
def test_the_vectors_are_the_plain_models_with_a_mark_on_each_word(encoder_of, tmp_path, family, packed):
    folder = save_decoder(tmp_path, family) if family == "llama" else encoder_of(family)
    opened, given = open_encoder(choice := ModelConfig(encoder=folder, mark_shared_tokens=True)), pairs(6)
    config, tokenizer = opened.spec.config, opened.tokenizer
    plain, segments = transformers.AutoModel.from_pretrained(folder).eval(), has_segments(tokenizer, config)
    words = plain.get_input_embeddings()
    marks = torch.randn(2, words.embedding_dim, generator=torch.Generator().manual_seed(0)) / 20
    weights = load_weights(opened)[0] | {MARKS: marks.numpy()}
    ours = Encoder(EncoderSpec(config, tokenizer.get_vocab_size(), weights, segments=segments), choice, packed).eval()
    ids, lengths = tokenize_pairs(tokenizer, [PAIR_MARK.join(pair) for pair in given], 100).take(np.arange(6), 100)
    with torch.no_grad():
        found = ours(torch.from_numpy(ids), Layout(lengths, torch.device("cpu")), False).packed
        for vectors, each in zip(found.split(lengths.tolist()), tokenizer.encode_batch(given), strict=True):
            end = each.ids.index(each.ids[-1]) + 1
            both = set(each.ids[:end]) & set(each.ids[end:])
            marked = words(torch.tensor(each.ids)) + marks[[int(token in both) for token in each.ids]]
            more = {"token_type_ids": torch.tensor([each.type_ids])} if segments else {}
            expected = plain(inputs_embeds=marked[None], **more)[0][0]
            torch.testing.assert_close(vectors, expected.roll(int(family == "llama"), 0), atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def echoes():
    """Whether the reply repeats a word of the text. Neither of them tells that alone."""
    draw, rows = random.Random(0), []
    for number in range(400):
        words = draw.sample(WORDS, 6)
        reply = [*words[3:5], words[0 if number % 2 else 5]]
        rows += [{"text": " ".join(words[:3]), "reply": " ".join(reply), "label": ("new", "echo")[number % 2]}]
    return pd.DataFrame(rows)


def test_pairs_learn_from_the_marks_and_a_later_study_goes_on_with_them(echoes, encoder, sample_file, tmp_path):
    job = {"data.train": echoes[:300], "data.pair": "reply", "model.encoder": encoder, "model.arch": "cnn"}
    unseen, steps, accuracy = echoes[300:], {"train.epochs": 5, "train.batch_size": 16, "train.head_lr": 5e-3}, {}
    for name, marked in {"default": None, "without": False}.items():
        api.train_here(tmp_path / name, job | steps | {"model.mark_shared_tokens": marked})
        accuracy[name] = msdf.evaluate(tmp_path / name, unseen)["scores"]["accuracy"]
    assert accuracy["default"] > 0.9 and accuracy["without"] < 0.7

    frozen = {"model.encoder": tmp_path / "default", "data.train": unseen, "train.frozen_layers": 1, "train.epochs": 1}
    api.train_here(tmp_path / "later", job | frozen)
    before, after = (msdf.load(tmp_path / name).model.encoder.shared_tokens.marks for name in ("default", "later"))
    assert before.any() and torch.equal(before, after)
    single = plan_of("train", f"data.train={sample_file}", f"model.encoder={tmp_path / 'default'}")
    assert not single.searcher.first.model.mark_shared_tokens


def test_only_pairs_on_a_pretrained_encoder_have_marks(quick, echoes, tmp_path):
    echoes.to_csv(file := tmp_path / "pairs.csv", index=False)
    paired = [*quick, f"data.train={file}", "data.pair=reply"]
    plan = plan_of("ablate", *paired, "ablation.plan={a: {}, b: {model.arch: cls}, c: {model.arch: lstm}}")
    marked = {(each["model.arch"], each["model.mark_shared_tokens"]) for each in plan.searcher._settings.values()}
    assert marked == {("msdf", True), ("cls", True), ("lstm", False)}
    assert not msdf.check(*paired, "model.trust_remote_code=true")["first_trial"]["model.mark_shared_tokens"]
    with pytest.raises(msdf.UserError, match=r"data\.pair is not set"):
        msdf.check(*quick, "model.mark_shared_tokens=true")
    with pytest.raises(msdf.UserError, match=r"from scratch, so model\.mark_shared_tokens does not apply"):
        msdf.check(*paired, "model.arch=lstm", "model.mark_shared_tokens=true")


@pytest.mark.slow
def test_a_study_stored_without_the_key_goes_on_without_marks(quick, echoes, tmp_path, in_process):
    echoes.to_csv(file := tmp_path / "pairs.csv", index=False)
    job, out = [*quick, f"data.train={file}", "data.pair=reply"], tmp_path / "out"
    before = msdf.tune(*job, "model.mark_shared_tokens=false", "search.trials=1", out=out)
    header = json.loads((out / "study.json").read_text())
    del header["job"]["model"]["mark_shared_tokens"], header["identity"]["model.mark_shared_tokens"]
    (out / "study.json").write_text(json.dumps(header))
    assert msdf.tune(*job, "search.trials=2", out=out)["history"][0]["params"] == before["history"][0]["params"]
    assert msdf.load(out).model.encoder.shared_tokens is None

    summary, plan = json.loads((out / "summary.json").read_text()), "ablation.plan={a: {}, b: {train.batch_size: 8}}"
    ablation = [*job, plan, f"ablation.start_from={out}"]
    del summary["best"]["settings"]["model.mark_shared_tokens"]
    (out / "summary.json").write_text(json.dumps(summary))
    assert not plan_of("ablate", *ablation).searcher.first.model.mark_shared_tokens
    summary["best"]["settings"] |= {"model.mark_shared_tokens": True, "model.linear_probe": True}
    (out / "summary.json").write_text(json.dumps(summary))
    assert plan_of("ablate", *ablation).identity["model.mark_shared_tokens"]
    assert not plan_of("ablate", *ablation, "model.arch=lstm").identity["model.mark_shared_tokens"]
