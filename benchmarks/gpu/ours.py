"""A trial as one of msdf's workers runs it."""

import numpy as np
import torch
import transformers

from benchmarks.gpu.cases import BATCH, DEVICE, Shape, Stopwatch
from benchmarks.work import useful_work
from msdf.config.schema import Job, nest
from msdf.models.pretrained import EncoderSpec, embedding_key
from msdf.models.token_arrays import TokenArrays
from msdf.tasks.classification import Classification
from msdf.training.distributed import DistributedContext
from msdf.training.inputs import Inputs
from msdf.training.learner import Learner


def make_inputs(encoder: str, classes: int, splits: dict[str, list[dict]]) -> Inputs:
    """What the driver sends to a worker, made without the driver's libraries."""
    tokens = {
        name: TokenArrays(
            np.concatenate([row["input_ids"] for row in rows]), np.cumsum([0, *(len(row["input_ids"]) for row in rows)])
        )
        for name, rows in splits.items()
    }
    model = transformers.AutoModel.from_pretrained(encoder)
    used = np.unique(np.hstack([each.ids for each in tokens.values()]))
    weights = {name: value.numpy() for name, value in model.state_dict().items()}
    weights[embedding_key(model)] = weights[embedding_key(model)][used]
    labels = {name: np.array([row["label"] for row in rows]) for name, rows in splits.items()}
    encoder_spec = EncoderSpec(model.config.to_dict(), model.config.vocab_size, weights, used)
    return Inputs(encoder_spec, Classification(list(map(str, range(classes)))), tokens, labels)


class Ours:
    def __init__(self, encoder: str, shape: Shape, train: list[dict], validation: list[dict]) -> None:
        self.inputs = make_inputs(encoder, shape.classes, {"train": train, "validation": validation})

    def learner(self, arch: str, params: dict) -> Learner:
        own = {key: value for key, value in params.items() if arch == "msdf" or key.startswith("train.")}
        fixed = {
            "model.arch": arch,
            "train.batch_size": BATCH,
            "train.epochs": 1,
            "train.seed": 0,
        }
        job = Job(**nest(own | fixed | {"model.dropout": params["model.dropout"]}))
        return Learner(job, self.inputs, DistributedContext(DEVICE))

    def trial(self, arch: str, params: dict, steps: int) -> dict[str, float]:
        stopwatch, losses = Stopwatch(steps), []
        learner = self.learner(arch, params)
        batches = np.random.default_rng(round(1e9 * params["train.lr"])).permutation(BATCH * steps).reshape(steps, -1)
        for step, batch in enumerate(batches):
            losses.append(learner.update(batch, step))
            if step % 10 == 9:  # as a trial does, to see whether it has diverged
                assert torch.stack(losses[-10:]).sum().isfinite()
            stopwatch.after_step(step + 1)
        figures = stopwatch.finish(lambda: learner.predict("validation"), len(self.inputs.tokens["validation"]))
        return figures | {"flops": figures["train"] * useful_work(learner, batches.ravel()) / batches.size}
