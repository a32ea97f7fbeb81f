"""Decoders as encoders, and LoRA."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import msdf
from msdf.config.schema import ModelConfig
from msdf.models.adapters import merged
from msdf.models.encoder import Encoder
from msdf.models.packing import Layout
from msdf.models.pretrained import EncoderSpec, load_weights, open_encoder
from msdf.models.token_arrays import tokenize
from msdf.training.distributed import DistributedContext
from msdf.training.learner import Learner
from tests.support.encoders import save_decoder
from tests.support.plans import plan_of

TEXTS = ["rain", "the old saw and some snow", "one apple"]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_a_head_reads_the_plain_models_last_vector_first(tmp_path, family):
    opened = open_encoder(choice := ModelConfig(encoder=save_decoder(tmp_path, family)))
    ours = Encoder(EncoderSpec(opened.spec.config, 0, load_weights(opened)[0]), choice, packed=True).eval()
    ids, lengths = tokenize(opened.tokenizer, TEXTS, 50).take(np.arange(3), 50)
    plain = transformers.AutoModel.from_pretrained(tmp_path).eval()
    with torch.no_grad():
        expected = [plain(torch.tensor([opened.tokenizer.encode(text).ids]))[0][0].roll(1, 0) for text in TEXTS]
        found = ours(torch.from_numpy(ids), Layout(lengths, torch.device("cpu")), False).packed
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=1e-4)


def test_adapters_merge_as_peft_merges_them_and_nothing_else_of_the_encoder_learns(deep):
    plan = plan_of("train", *deep, "train.lora_rank=2", "train.lr=1e-2")
    job = plan.searcher.first
    learner = Learner(job, plan.tokenized.of(job.model).inputs(), DistributedContext(torch.device("cpu")))
    before = merged(learner.model.state_dict())
    for step in range(3):
        learner.update(np.arange(16), step)
    ours = merged(learner.model.state_dict())
    changed = {name for name in ours if name.startswith("encoder.") and not np.array_equal(ours[name], before[name])}
    adapted = {name: module for name, module in learner.model.named_modules() if hasattr(module, "lora_A")}
    assert changed == {f"{name}.weight" for name in adapted} and len(changed) == 4 * 6
    for name, module in adapted.items():
        module.merge()
        np.testing.assert_allclose(ours[f"{name}.weight"], module.base_layer.weight.detach(), atol=1e-6)


@pytest.mark.slow
def test_a_search_of_a_decoders_adapters_saves_a_plain_model(sample_file, in_process, tmp_path):
    job = [
        f"data.train={sample_file}",
        f"model.encoder={save_decoder(tmp_path / 'small', 'llama')}",
        "train.lora_rank=4",
    ]
    summary = msdf.tune(
        *job, "train.epochs=6", "train.lr=2.5e-3", "search.trials=2", "search.prune=false", out=tmp_path / "out"
    )
    assert summary["best"]["refit"] and summary["best"]["test"]["accuracy"] > 0.7
    assert not any("lora" in name for name in load_file(tmp_path / "out/model/model.safetensors"))
    assert msdf.evaluate(tmp_path / "out", sample_file)["scores"]["accuracy"] > 0.8
