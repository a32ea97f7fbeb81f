"""A saved model, computed by torch."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from msdf import plugins
from msdf.config.schema import ModelConfig
from msdf.environment import gpu_preview
from msdf.errors import UserError
from msdf.models import saved
from msdf.models.classifier import Classifier, map_rows
from msdf.models.precision import compute_type, computing_in
from msdf.models.pretrained import EncoderSpec
from msdf.models.token_arrays import TokenArrays
from msdf.serving.model import Model
from msdf.training.distributed import best_device


def _choice(folder: Path, card: saved.Card, trust_code: bool) -> ModelConfig:
    settings = card.job["model"]
    own_head = plugins.is_plugin(settings["arch"])
    if (own_head or settings["trust_remote_code"]) and not trust_code:
        code = f"the head in {folder / saved.HEAD}" if own_head else f"the code of {settings['encoder']}"
        raise UserError(f"This model runs {code}. If you trust it, add --trust-code (in Python, trust_code=True).")
    if own_head:  # the folder's copy, never the user's present version of the file
        settings = settings | {"arch": f"{folder / saved.HEAD}:{settings['arch'].rpartition(':')[2]}"}
    return ModelConfig(**settings)


class Predictor(Model):
    def __init__(self, path: Path, trust_code: bool = False, cpu_only: bool = False) -> None:
        super().__init__(path)
        device, self._trust_code = torch.device("cpu") if cpu_only else best_device(), trust_code
        self._gpus = [device] if device.type == "cuda" else []
        self.after_batch: Callable[[], None] = lambda: None  # may raise to cancel a long prediction
        self.model = self.build(packed=device.type == "cpu" or gpu_preview()).to(device)
        # A CPU is quickest in float32. A GPU computes as in training, but may lack that card's bf16.
        precision = self.card.job["train"].get("precision", "auto").replace("bf16", "auto")
        self._dtype = compute_type(precision if device.type == "cuda" and gpu_preview() else "float32", device)
        self.threshold = None if self.model.threshold is None else self.model.threshold.item()

    def build(self, packed: bool) -> Classifier:
        """On the CPU. Building a model seeds torch, and the caller's random numbers must go on as they were."""
        card = self.card
        with saved.reading(self.folder, saved.CARD), torch.random.fork_rng(self._gpus):
            spec = EncoderSpec(
                card.encoder_config, card.vocabulary_size, revision=card.encoder_revision, segments=self.segments
            )
            choice = _choice(self.folder, card, self._trust_code)
            model = Classifier(spec, choice, self.task.outputs, packed, has_threshold=self.task.has_threshold)
            model.in_chunks = self.long_texts == "chunks"
        with saved.reading(self.folder, saved.WEIGHTS) as file:
            model.load_state_dict(load_file(file))
        return model.eval()

    def _predict(self, tokens: TokenArrays) -> np.ndarray:
        model = self.model
        with computing_in(self._dtype, model.device):
            logits = map_rows(model, model, model.classes, tokens, self.max_length, after_batch=self.after_batch)
        model.head.signals()  # which a head gathers until it is asked
        return self.task.predictions(logits.cpu()).numpy()
