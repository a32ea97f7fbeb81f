"""A linear model of words in front of the graph. It answers the texts that it is sure of, and passes on the rest."""

import io
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_matrix
from scipy.special import log_softmax, softmax
from scipy.stats import hmean
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from torch import Tensor, nn

from msdf.config.schema import DataConfig
from msdf.errors import UserError
from msdf.exporting.graph import trace
from msdf.serving.exported import Exported, import_extra
from msdf.serving.files import file_texts
from msdf.serving.model import Model
from msdf.tasks.baseline import commonest, out_of_fold
from msdf.tasks.metrics import fit_temperature

_FEWEST_TEXTS, _MOST_TEXTS, _MOST_WEIGHTS = 500, 10_000, 2_000_000
_BUCKETS, _STRIDE = 500_009, 1_000_003  # primes
_FOLDS, _TEXTS_A_CLASS = 5, 50
_AGREEMENT = 0.995  # macro F1 against the model's own answers, so that a rare class is not given up
_LEAST_SHARE = 0.1


def choose_texts(model: Model, source: Any, config: DataConfig, scored: Iterable[str]) -> list[str]:
    """Those to learn from, without the `scored` ones. Refuses a model that cannot have a cascade."""
    if isinstance(source, bool):
        raise UserError("cascade takes a file, a table or a list of texts to learn from.")
    if model.task.problem_type != "single_label_classification" or model.threshold is not None or model.paired:
        raise UserError("--cascade is for one text with one class, and no data.positive.")
    if model.long_texts == "chunks":
        raise UserError("--cascade cannot read long texts in chunks, as this model does.")
    texts = set(model.read(file_texts(model, source, config)[0])).difference(scored)
    if len(texts) < _FEWEST_TEXTS:
        raise UserError(
            f"--cascade needs {_FEWEST_TEXTS} different texts that are not validation, test or --rows texts, "
            f"and got {len(texts)}."
        )
    ordered = sorted(texts)
    return [ordered[row] for row in np.random.default_rng(0).permutation(len(ordered))[:_MOST_TEXTS]]


def _buckets(ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Of each token and each pair of neighbours, with their mask."""
    pairs = (ids[:, :-1] + 1) * _STRIDE + ids[:, 1:]
    return torch.cat([ids, pairs], 1) % _BUCKETS, torch.cat([mask, mask[:, 1:]], 1)


class _Words(nn.Module):
    """Logistic regression on TF-IDF. Column 0 is for unknown words: it has no weights, so they make a text unsure."""

    def __init__(self, ids: Tensor, mask: Tensor, classes: int) -> None:
        super().__init__()
        buckets, real = _buckets(ids, mask)
        counts = np.bincount(buckets[real > 0], minlength=_BUCKETS)
        kept = commonest(counts, len(ids), _MOST_WEIGHTS // classes)
        self.columns = nn.Buffer(torch.zeros(_BUCKETS, dtype=torch.int32))
        self.columns[kept] = torch.arange(1, len(kept) + 1, dtype=torch.int32)
        self.idf = nn.Buffer(1 + torch.tensor(len(ids) / np.r_[1, counts[kept]]).float().log().relu())
        self.weight, self.bias = nn.Buffer(torch.zeros(len(kept) + 1, classes)), nn.Buffer(torch.zeros(classes))
        self.least_confidence, self.temperature = 1.0, 1.0

    def features(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        buckets, real = _buckets(ids, mask)
        columns = self.columns[buckets].long()
        return columns, nn.functional.normalize(self.idf[columns] * real)

    def forward(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Every text's logits, and [unsure texts, 1]: their places in the batch."""
        columns, values = self.features(ids, mask)
        logits = (values[:, None] @ self.weight[columns])[:, 0] + self.bias
        return logits / self.temperature, (logits.softmax(1).amax(1) <= self.least_confidence).nonzero()


def _fit(features: csr_matrix, answers: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Weights and biases. A text without words stands for each class, so that none is missing."""
    rows = features.copy()
    rows.resize(len(answers) + classes, rows.shape[1])
    with warnings.catch_warnings(action="ignore"):  # about stopping early
        fitted = LogisticRegression(C=20, solver="newton-cg", max_iter=15).fit(rows, np.r_[answers, :classes])
    both = np.c_[fitted.coef_, fitted.intercept_].T
    both = np.pad(both, ((0, 0), (classes - both.shape[1], 0)))  # two classes get one column
    return both[:-1], both[-1]


def _require_every_class(model: Model, answers: np.ndarray) -> None:
    """The folds cannot show that under one in n of a class's n texts go astray, so the harmonic mean counts."""
    counts = np.bincount(answers, minlength=model.task.outputs)
    if hmean(counts + 1) < _TEXTS_A_CLASS:
        rarest = np.argsort(counts, kind="stable")[:3]
        named = ", ".join(f"{counts[at]} as '{model.task.labels[at]}'" for at in rarest if counts[at] < _TEXTS_A_CLASS)
        raise UserError(
            f"--cascade needs about {_TEXTS_A_CLASS} texts of each class. "
            f"Of these {len(answers):,}, the model takes {named}."
        )


def _least_confidence(confidence: np.ndarray, own: np.ndarray, answers: np.ndarray) -> float:
    least = 1.0
    for lower in np.quantile(confidence, np.linspace(0.99, 0, 100)):
        if f1_score(answers, np.where(confidence > lower, own, answers), average="macro") < _AGREEMENT:
            break
        least = float(lower)
    return least


def add_cascade(model: Exported, texts: list[str], graph: Path) -> float:
    """Returns the share of texts that it answers, out of fold. If that is too small, the graph stays and it is 0."""
    taught, classes = model.predict_proba(texts), model.task.outputs
    answers = taught.argmax(1)
    _require_every_class(model, answers)
    batch = model.tokens(texts).take(np.arange(len(texts)), model.max_length)
    ids, mask = map(torch.from_numpy, model.padded(*batch).values())
    words = _Words(ids, mask, classes)
    columns, values = (each.numpy() for each in words.features(ids, mask))
    known = np.nonzero(columns * (values > 0))
    features = csr_matrix((values[known], (known[0], columns[known])), (len(texts), len(words.idf)))

    def held_out(rest: np.ndarray, held: np.ndarray) -> np.ndarray:
        weight, bias = _fit(features[rest], answers[rest], classes)
        return features[held] @ weight + bias

    logits = out_of_fold(np.arange(len(texts)) % _FOLDS, held_out)
    confidence = softmax(logits, 1).max(1)
    words.least_confidence = _least_confidence(confidence, logits.argmax(1), answers)
    sure = confidence > words.least_confidence
    if sure.mean() < _LEAST_SHARE:
        return 0.0
    words.temperature = fit_temperature(lambda scale: -(taught[sure] * log_softmax(scale * logits[sure], 1)).sum())
    for buffer, fitted in zip((words.weight, words.bias), _fit(features, answers, classes), strict=True):
        buffer.copy_(torch.from_numpy(fitted))
    _put_in_front(words, graph)
    return float(sure.mean())


def _put_in_front(words: _Words, path: Path) -> None:
    """The graph becomes a branch, as its operators cannot take a batch of no texts."""
    onnx = import_extra("onnx")
    node, main = onnx.helper.make_node, onnx.load(path)
    trace(words, ["quick", "unsure"], traced := io.BytesIO())
    front, inner = onnx.load_from_string(traced.getvalue()).graph, onnx.compose.add_prefix_graph(main.graph, "model/")

    def branch(nodes: list[Any], weights: list[Any]) -> Any:
        name = nodes[-1].output[0]
        result = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        return onnx.helper.make_graph(nodes, name, [], [result], weights)

    taken = [node("GatherND", [each.name, "unsure"], [f"model/{each.name}"]) for each in main.graph.input]
    merge = node("ScatterND", ["quick", "unsure", "model/logits"], ["merged"])
    branches = {
        "then_branch": branch([*taken, *inner.node, merge], list(inner.initializer)),
        "else_branch": branch([node("Identity", ["quick"], ["unchanged"])], []),
    }
    nodes = [
        *front.node,
        node("Size", ["unsure"], ["count"]),
        node("Cast", ["count"], ["any"], to=onnx.TensorProto.BOOL),
        node("If", ["any"], ["logits"], **branches),
        node("Softmax", ["logits"], ["probabilities"], axis=1),
    ]
    main.graph.CopyFrom(
        onnx.helper.make_graph(nodes, "cascade", main.graph.input, main.graph.output, front.initializer)
    )
    onnx.save(main, path)
    onnx.checker.check_model(path)
