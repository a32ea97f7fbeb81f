import numpy as np
import pytest
import torch
import transformers
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional

from benchmarks.gpu.agreement import gradient, still
from msdf.config.schema import TrainConfig
from msdf.models.pretrained import load_weights, open_encoder
from msdf.training.distributed import DistributedContext
from msdf.training.learner import Learner
from msdf.training.optimizer import rate_factor, take_step
from msdf.training.trial import TrialRun

CPU = DistributedContext(torch.device("cpu"))
BATCH = np.arange(13)


def without_dropout(job, inputs):
    return Learner(job.model_copy(update={"model": job.model.model_copy(update={"dropout": 0.0})}), still(inputs), CPU)


@pytest.mark.parametrize("change", [{"train.micro_batch_size": 4}, {"train.packed": False}], ids=str)
def test_the_gradient_is_the_whole_batchs(prepared, change):
    whole, other = without_dropout(*prepared()), without_dropout(*prepared(change))
    torch.testing.assert_close(gradient(other, BATCH), gradient(whole, BATCH), atol=1e-6, rtol=1e-3)


def test_steps_match_a_plain_loop_over_the_whole_vocabulary(prepared):
    job, inputs = prepared({"model.arch": "cls", "train.schedule": "constant", "train.lr": 1e-3, "train.clip": 0.5})
    learner = without_dropout(job, inputs)
    plain = transformers.BertModel.from_pretrained(job.model.encoder, add_pooling_layer=False).eval()
    classify = torch.nn.Linear(32, 3)
    classify.load_state_dict(learner.model.head.classify[1].state_dict())
    decaying = [p for name, p in plain.named_parameters() if p.dim() > 1 and "word_embeddings" not in name]
    optimizer = torch.optim.AdamW(
        [
            {"params": decaying, "lr": 1e-3},
            {"params": [p for p in plain.parameters() if not any(p is q for q in decaying)], "weight_decay": 0},
            {"params": [classify.weight], "lr": job.train.head_lr},
            {"params": [classify.bias], "lr": job.train.head_lr, "weight_decay": 0},
        ]
    )
    for step in range(6):
        rows = BATCH + 13 * step
        ids, lengths = inputs.tokens["train"].take(rows, job.train.max_length)
        padded = torch.nn.utils.rnn.pad_sequence(torch.tensor(ids).split(lengths.tolist()), True, 1)
        logits = classify(plain(padded, attention_mask=padded != 1).last_hidden_state[:, 0])
        loss = functional.cross_entropy(logits, torch.tensor(inputs.labels["train"][rows]).long())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_([*plain.parameters(), *classify.parameters()], 0.5)
        optimizer.step()
        assert learner.update(rows, step).item() == pytest.approx(loss.item(), abs=1e-4)
    weights, key = load_weights(open_encoder(job.model))
    unused = np.setdiff1d(np.arange(len(weights[key])), inputs.encoder_spec.tokens_in_use)
    assert len(unused) and np.array_equal(plain.state_dict()[key][unused], weights[key][unused])


def test_each_part_has_its_rate_and_decay(prepared):
    rates = {"train.lr": 0.01, "train.head_lr": 0.2, "train.fusion_lr": 0.3}
    learner = Learner(*prepared(rates | {"train.layer_decay": 0.5, "train.frozen_layers": 1}), CPU)
    groups = {id(p): (g["peak_lr"], g["weight_decay"]) for g in learner.optimizer.param_groups for p in g["params"]}
    found = {name: groups.get(id(parameter)) for name, parameter in learner.model.named_parameters()}
    layer = "encoder.model.encoder.layer.{}.output.{}".format
    assert found["encoder.model.embeddings.word_embeddings.weight"] is found[layer(0, "dense.weight")] is None
    assert found[layer(1, "dense.weight")] == (0.0025, 0.01)
    assert found[layer(3, "dense.weight")] == (0.01, 0.01)
    assert found[layer(3, "dense.bias")] == found[layer(3, "LayerNorm.weight")] == (0.01, 0)
    assert found["head.fusion_logit"] == (0.3, 0)
    assert {found[f"head.vcdm.afm.{name}"] for name in ("alpha", "beta", "gamma", "log_epsilon")} == {(0.2, 0)}
    assert found["head.vcdm.region.weight"] == (0.2, 0.01)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_schedule_is_transformers_with_no_wasted_first_step(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1)
    theirs = transformers.get_scheduler(schedule, optimizer, 10, 100).lr_lambdas[0]
    ours = [rate_factor(step, 100, TrainConfig(schedule=schedule, warmup=0.1)) for step in range(100)]
    assert ours == pytest.approx([theirs(step + (step < 10)) for step in range(100)])


@pytest.mark.parametrize("remedy", ["class_weights", "focal"])
def test_remedies_losses(prepared, remedy):
    learner = without_dropout(*prepared({"train.remedy": remedy, "train.imbalance": 4}))
    labels = learner.inputs.labels["train"]
    right = learner.predict("train", BATCH)[0][BATCH, labels[BATCH]]
    weights = compute_class_weight("balanced", classes=np.arange(3), y=labels[learner.rows])[labels[BATCH]]
    expected = -np.log(right) * (weights if remedy == "class_weights" else (1 - right) ** 2)
    assert learner.gradients(BATCH, 0).item() == pytest.approx(expected.mean(), rel=1e-4)


def test_short_of_memory_it_halves_the_micro_batch_and_keeps_the_gradient(prepared):
    def holding(most):
        learner = without_dropout(*prepared())
        # A real allocation failure, for batches of more than `most` texts.
        learner.model.register_forward_pre_hook(
            lambda _, batch: (torch.empty(2**50), None)[1] if len(batch[1]) > most else None
        )
        return learner

    cramped = holding(3)
    torch.testing.assert_close(gradient(cramped, BATCH), gradient(holding(99), BATCH), atol=1e-6, rtol=1e-3)
    assert cramped.micro_batch_size == 2
    np.testing.assert_allclose(holding(3).predict("validation")[0], holding(999).predict("validation")[0], atol=1e-5)
    with pytest.raises(RuntimeError, match="allocate"):
        gradient(holding(0), BATCH)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_close_to_float32(prepared, precision):
    halves, singles = (without_dropout(*prepared({"train.precision": name})) for name in (precision, "auto"))
    assert halves.dtype.itemsize == 2 and singles.dtype == torch.float32
    for step in range(3):
        assert halves.update(BATCH, step).item() == pytest.approx(singles.update(BATCH, step).item(), abs=0.02)


def test_a_step_that_overflows_fp16_is_skipped_and_the_scale_is_kept_in_the_checkpoint(prepared):
    job, inputs = prepared({"train.precision": "fp16", "model.linear_probe": False})
    run, resumed = (TrialRun(job, inputs, DistributedContext(torch.device("cpu"))) for _ in range(2))
    run.learner.scaler.load_state_dict(run.learner.scaler.state_dict() | {"scale": 2.0**40})
    before = [each.clone() for each in run.learner.parameters]
    run.run_until(1)
    torch.testing.assert_close(run.learner.parameters, before, atol=0, rtol=0)
    resumed.load_state_dict(run.state_dict())
    assert resumed.learner.scaler.get_scale() == 2.0**39


@pytest.mark.parametrize("limit", [0.01, 100, None])
@pytest.mark.parametrize("scales_loss", [True, False])
def test_clipping_is_torchs_with_and_without_loss_scaling(scales_loss, limit):
    ours, theirs = (torch.nn.Parameter(torch.ones(5)) for _ in range(2))
    optimizer, scaler = torch.optim.AdamW([ours], fused=True), torch.amp.GradScaler("cpu", enabled=scales_loss)
    scaler.scale(ours @ torch.arange(5.0)).backward()
    take_step(optimizer, scaler, limit)
    theirs.grad = torch.arange(5.0)
    torch.nn.utils.clip_grad_norm_(theirs, limit or np.inf)
    torch.testing.assert_close(optimizer.state[ours]["exp_avg"], 0.1 * theirs.grad)
