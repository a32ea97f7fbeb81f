"""An exported model, computed by ONNX Runtime. Imports no torch."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from msdf.errors import UserError
from msdf.files import read_json
from msdf.models import saved
from msdf.models.token_arrays import TokenArrays, split_chunks
from msdf.serving.model import Model

LABELS = "labels.json"
_BATCH_TOKENS, _BATCHES_A_CORE = 512, 8


def import_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UserError(
            f"This needs {name.partition('.')[0]}, from msdf's onnx extra: pip install 'msdf[onnx]'"
        ) from None


class Exported(Model):
    def __init__(self, path: Path) -> None:
        self._runtime = import_extra("onnxruntime")
        super().__init__(path)
        with saved.reading(self.folder, LABELS) as file:
            described = read_json(file)
            self.threshold, self._pad = described["threshold"], described["pad_token_id"]
        # Python's own count of CPUs, and so ONNX Runtime's, ignores a container's limit.
        self._cpus = joblib.cpu_count()
        with saved.reading(self.folder, saved.GRAPH) as file:
            self._graph = file.read_bytes()  # as the folder may be gone when the second session is wanted
            self._session = self._open(self._cpus)

    def _open(self, threads: int) -> Any:
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads = threads
        # Its fused sum and norm takes five times as long as the two apart.
        return self._runtime.InferenceSession(
            self._graph, options, ["CPUExecutionProvider"], disabled_optimizers=["SkipLayerNormFusion"]
        )

    @cached_property
    def _one_thread(self) -> Any:
        """For a batch on each core, which leaves none idle during a batch's small operators."""
        return self._open(1)

    def _predict(self, tokens: TokenArrays) -> np.ndarray:
        batches = list(tokens.batches(np.arange(len(tokens)), self.max_length, _BATCH_TOKENS))
        taken = (tokens.take(batch, self.max_length) for batch in batches)
        if len(batches) < _BATCHES_A_CORE * self._cpus:
            parts = [self._run(self._session, each) for each in taken]
        else:
            with ThreadPoolExecutor(self._cpus) as pool:
                parts = list(pool.map(partial(self._run, self._one_thread), taken))
        return np.concatenate(parts)[np.argsort(np.concatenate(batches))]

    def _run(self, session: Any, batch: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        ids, lengths = batch
        if self.long_texts != "chunks":
            return session.run(None, self.padded(ids, lengths))[0]
        from scipy.special import expit, softmax

        sizes, text, shares = split_chunks(ids, lengths)
        logits = session.run(None, self.padded(ids, sizes))[1]
        logits = np.add.reduceat(logits * shares[:, None], np.searchsorted(text, np.arange(len(lengths))))
        if self.task.problem_type == "regression":
            return logits
        return expit(logits) if self.task.problem_type == "multi_label_classification" else softmax(logits, 1)

    def padded(self, ids: np.ndarray, lengths: np.ndarray) -> dict[str, np.ndarray]:
        mask = np.arange(lengths.max()) < lengths[:, None]
        padded = np.full(mask.shape, self._pad, np.int64)
        padded[mask] = ids
        inputs = {"input_ids": padded, "attention_mask": mask.astype(np.int64)}
        if self.segments:
            closing = (padded == ids[-1]) & mask
            inputs["token_type_ids"] = ((closing.cumsum(1) > closing) & mask).astype(np.int64)
        return inputs
