"""How far logits and gradients lie from the plain float32 model's: the fast path's, beside torch's autocast.

python -m benchmarks.gpu.agreement [--size base] [--shapes thucnews waimai ag_news]
"""

import argparse
import dataclasses
import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.figures import parse
from benchmarks.gpu.cases import BATCH, SHAPES, SIZES, Shape, card, params_of
from benchmarks.gpu.ours import Ours
from msdf.training.inputs import Inputs
from msdf.training.learner import Learner

PLAIN = {"train.packed": False, "train.precision": "float32"}
SIDES = {
    "fast path": {"train.packed": True, "train.precision": "bf16"},
    "autocast": PLAIN | {"train.precision": "bf16"},
    "fp16": {"train.precision": "fp16"},
}


def still(inputs: Inputs) -> Inputs:
    """Without the encoder's dropout."""
    config = {key: 0.0 if "dropout" in key and value else value for key, value in inputs.encoder_spec.config.items()}
    return dataclasses.replace(inputs, encoder_spec=dataclasses.replace(inputs.encoder_spec, config=config))


def gradient(learner: Learner, batch: np.ndarray, step: int = 0) -> list[torch.Tensor]:
    learner.gradients(batch, step)
    return [parameter.grad / learner.scaler.get_scale() for parameter in learner.parameters]


def distance(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
    """As a share of the second's norm. In float64, as a float32 sum over bert-base's weights loses the small ones."""
    pairs = [(mine.double(), other.to(mine.device).double()) for mine, other in zip(ours, theirs, strict=True)]
    return (sum((a - b).square().sum() for a, b in pairs) / sum(b.square().sum() for _, b in pairs)).sqrt().item()


def one_pass(learner: Learner) -> dict[str, list[torch.Tensor]]:
    logits = []
    with learner.model.register_forward_hook(lambda _module, _inputs, output: logits.append(output.detach())):
        return {"gradient": gradient(learner, np.arange(BATCH)), "logits": logits}


def gaps(encoder: str, shape: Shape, arch: str, sides: dict[str, dict]) -> dict[str, dict[str, float]]:
    """Each side's distances from the plain model, on one batch, with the same weights and no dropout."""
    player = Ours(encoder, shape, shape.rows(BATCH, 0), shape.rows(1, 1))
    player.inputs, params = still(player.inputs), params_of(0, shape) | {"model.dropout": 0.0}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # or its GRU would not be in float32
        plain = one_pass(player.learner(arch, params | PLAIN))
    passes = ((side, one_pass(player.learner(arch, params | settings))) for side, settings in sides.items())
    return {side: {what: distance(found[what], plain[what]) for what in plain} for side, found in passes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--size", choices=SIZES, default="base")
    arguments, figures = parse(parser, "agreement")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    figures.add("card", **card())
    with tempfile.TemporaryDirectory() as scratch:
        for data, arch in itertools.product(arguments.shapes, ("msdf", "cls")):
            encoder = SHAPES[data].save_encoder(Path(scratch), arguments.size)
            for side, found in gaps(encoder, SHAPES[data], arch, SIDES).items():
                figures.add("gaps", data=data, arch=arch, side=side, **found)


if __name__ == "__main__":
    main()
