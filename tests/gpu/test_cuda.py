"""The GPU's fast path against the plain float32 model. Needs only what `models` and `training` need."""

import gc
import io

import numpy as np
import pytest
import torch

from benchmarks.gpu.agreement import PLAIN, distance, gradient, still
from benchmarks.gpu.ours import make_inputs
from msdf.config.schema import Job, nest
from msdf.models import fused, graphs
from msdf.models.attention import flash_attend
from msdf.models.heads.options import BUILT_IN
from msdf.models.packing import Layout, Tokens
from msdf.models.recurrent import Bidirectional
from msdf.training.distributed import DistributedContext
from msdf.training.learner import Learner
from msdf.training.trial import TrialRun
from tests.support.encoders import FAMILIES, save_encoder

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

GPU = DistributedContext(torch.device("cuda"))
BATCHES = np.arange(96).reshape(6, 16)
TRAIN = {"lr": 1e-3, "head_lr": 1e-3, "fusion_lr": 1e-3, "epochs": 2, "max_length": 200, "batch_size": 16, "seed": 0}


def inputs_for(folder, count=96, longest=200):
    random = np.random.default_rng(0)
    lengths = (2 * (longest / 2) ** random.random(count)).astype(int)  # some reach beyond ModernBERT's window
    rows = [{"input_ids": random.integers(4, 70, length), "label": random.integers(3)} for length in lengths]
    return make_inputs(folder, 3, {"train": rows, "validation": rows})


def job_with(settings=None):
    defaults = {f"train.{key}": value for key, value in TRAIN.items()} | {"model.dropout": 0.0}
    return Job(**nest(defaults | (settings or {})))


def assert_agree(inputs, settings, fast_only=None):
    """On batches of several shapes, the first of them again once the others have used the graphs' memory."""
    fast = Learner(job_with(settings | (fast_only or {})), inputs, GPU)
    plain = Learner(job_with(settings | PLAIN), inputs, GPU)
    for batch in [*BATCHES[:3], BATCHES[3, :1], BATCHES[0]]:
        ours, theirs = gradient(fast, batch), gradient(plain, batch)
        assert distance(ours, theirs) < 0.15
        # Each tensor too, so that a small one cannot hide. A key's bias has no gradient but rounding.
        floor = 0.01 * max(each.norm() for each in theirs)
        assert all((a - b).norm() < 0.5 * b.norm() + floor for a, b in zip(ours, theirs, strict=True))
    np.testing.assert_allclose(fast.predict("validation")[0], plain.predict("validation")[0], atol=0.02)


@pytest.fixture(scope="module")
def inputs(encoder):
    return inputs_for(encoder)


@pytest.mark.parametrize("arch", ["msdf", "cls"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(encoder_of, family, arch):
    assert_agree(still(inputs_for(encoder_of(family))), {"model.arch": arch})


def test_marks_of_shared_tokens(inputs):
    assert_agree(still(inputs), {"model.mark_shared_tokens": True})


@pytest.mark.parametrize("arch", BUILT_IN)
def test_each_head(inputs, arch):
    assert_agree(still(inputs), {"model.arch": arch})


@pytest.mark.parametrize(
    "settings",
    [{"model.layers": name} for name in ("second_to_last", "sum_all", "concat_last_four")]
    + [{"train.frozen_layers": count} for count in (2, 4, 0)]
    + [{"model.num_heads": count} for count in (2, 4, 16)]
    + [{"train.seed": 1}],
    ids=str,
)
def test_settings_take_effect_in_graphs_that_an_earlier_trial_left(inputs, settings):
    gradient(Learner(job_with(), still(inputs), GPU), BATCHES[0])
    gc.collect()
    assert_agree(still(inputs), settings)


@pytest.mark.parametrize("fast_only", [{"train.micro_batch_size": 5}, {"train.precision": "float32"}], ids=str)
def test_other_ways_to_the_same_gradient(inputs, fast_only):
    assert_agree(still(inputs), {}, fast_only)


@pytest.mark.parametrize("settings", [{"model.arch": arch} for arch in BUILT_IN], ids=str)
def test_each_head_in_fp16(inputs, settings):
    assert_agree(still(inputs), settings, {"train.precision": "fp16"})


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_fp16(encoder_of, family):
    assert_agree(still(inputs_for(encoder_of(family))), {}, {"train.precision": "fp16"})


def test_without_triton(encoder_of, monkeypatch):
    monkeypatch.setattr(fused, "runs_on", lambda device: False)
    gc.collect()
    graphs.release_memory()
    assert_agree(still(inputs_for(encoder_of("bert"))), {})
    gc.collect()
    graphs.release_memory()


def test_the_plain_model_is_the_cpus(inputs):
    sides = [
        Learner(job_with(PLAIN), still(inputs), context) for context in (GPU, DistributedContext(torch.device("cpu")))
    ]
    assert distance(*(gradient(side, BATCHES[0]) for side in sides)) < 0.01


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_updates_follow_the_plain_models(inputs, precision):
    sides = ({"train.precision": precision}, PLAIN)
    fast, plain = (Learner(job_with({"train.clip": 0.1} | more), still(inputs), GPU) for more in sides)
    ours, theirs = ([side.update(BATCHES[0], step).item() for step in range(12)] for side in (fast, plain))
    assert theirs[-1] < theirs[0] - 0.1
    assert ours == pytest.approx(theirs, abs=0.03)


def test_the_next_trial_captures_nothing_and_has_its_own_dropout_and_rate(inputs, monkeypatch):
    def trial(settings):
        gc.collect()
        learner = Learner(job_with(settings), inputs, GPU)
        return [learner.update(BATCHES[0], step).item() for step in range(3)]

    graphs.release_memory()
    first = trial({})
    monkeypatch.setattr(graphs, "_Capture", None)
    dropped, faster, again = trial({"model.dropout": 0.5}), trial({"train.lr": 1e-2}), trial({})
    assert again == pytest.approx(first, abs=1e-4)
    assert abs(dropped[0] - first[0]) > 1e-3
    assert faster[0] == first[0] and abs(faster[2] - first[2]) > 1e-3


def test_the_encoders_masks_depend_on_the_step_alone(inputs):
    graphs.release_memory()
    learner = Learner(job_with({"model.arch": "cls"}), inputs, GPU)
    capturing, other, replaying = (gradient(learner, BATCHES[0], step) for step in (0, 1, 0))
    assert distance(replaying, capturing) < 0.01 < 0.1 < distance(other, capturing)


def test_attention_drops_the_same_weights_both_ways():
    torch.manual_seed(0)
    layout = Layout(np.array([9, 200, 1, 64]), GPU.device)
    query, key, value = torch.randn(3, 274, 2, 16, device="cuda")
    result = flash_attend(layout.spans, query, key, value.requires_grad_(), dropout=0.5).float()
    # The result is linear in the values, so these are equal only if the backward pass has the same mask.
    (back,) = torch.autograd.grad(result, value, result.detach())
    assert (back * value).sum().item() == pytest.approx(result.square().sum().item(), rel=0.01)
    assert distance([result.detach()], [flash_attend(layout.spans, query, key, value).detach().float()]) > 0.5


@pytest.mark.parametrize("cell", [torch.nn.GRU, torch.nn.LSTM])
def test_two_directions_at_once_are_the_two_in_turn(cell):
    torch.manual_seed(0)
    layer, sides = Bidirectional(cell, 384, 384).cuda(), []
    for seed in range(4):
        layout = Layout(np.random.default_rng(seed % 2).integers(1, 100 + 20 * (seed % 2), 64), GPU.device)
        values = torch.randn(len(layout.positions), 384, device="cuda", requires_grad=True)
        for layer.graphed in (True, False):
            layer.zero_grad()
            values.grad, states = None, layer(Tokens(values, layout)).packed
            states.sin().sum().backward()
            sides.append([states.detach(), values.grad, *(each.grad.clone() for each in layer.parameters())])
        assert max(distance([a], [b]) for a, b in zip(*sides[-2:], strict=True)) < 2e-3


@pytest.mark.parametrize("arch", ["msdf", "cls"])
def test_a_step_never_waits_for_the_gpu(inputs, arch):
    learner = Learner(job_with({"model.arch": arch}), inputs, GPU)
    first = learner.update(BATCHES[0], 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = learner.update(BATCHES[0], 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert first != second


def finished(job, inputs, state=None):
    run = TrialRun(job, inputs, GPU)
    if state:
        run.load_state_dict(state)
    run.run_until(run.steps)
    return run.best_predictions(False)["validation"]


def test_a_checkpoint_leads_to_the_same_result(inputs):
    paused, saved = TrialRun(job := job_with({}), inputs, GPU), io.BytesIO()
    paused.run_until(paused.steps // 2)
    torch.save(paused.state_dict(), saved)
    resumed = finished(job, inputs, torch.load(io.BytesIO(saved.getvalue()), map_location="cpu"))
    np.testing.assert_allclose(resumed, finished(job, inputs), atol=0.01)


def test_memory_is_flat_over_twenty_trials(inputs):
    held = []
    for trial in range(20):
        kind = {"model.num_heads": 2 ** (trial % 4), "model.gru_size": 8 << trial % 2, "train.seed": trial % 4}
        finished(job_with({"model.dropout": trial / 40} | kind), inputs)
        gc.collect()
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert held[-1][0] <= held[3][0] and held[-1][1] <= 1.05 * held[3][1]


@pytest.mark.parametrize("share", [0.35, 0.6, 0.9])
def test_a_real_lack_of_memory_is_survived(tmp_path, share):
    inputs = still(inputs_for(save_encoder(tmp_path, hidden_size=256, intermediate_size=4096), count=1024))
    job, batch = job_with({"train.batch_size": 1024}), np.arange(1024)
    gc.collect()
    graphs.release_memory()
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    expected = [each.cpu() for each in gradient(Learner(job, inputs, GPU), batch)]
    allowed = before + share * (torch.cuda.max_memory_allocated() - before)
    gc.collect()
    graphs.release_memory()
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        cramped = Learner(job, inputs, GPU)
        assert distance(gradient(cramped, batch), expected) < 0.05
        assert cramped.micro_batch_size < 1024
        assert np.isfinite(cramped.predict("validation")[0]).all()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
