"""`msdf export`: writes the folder, checks it against the model, and only then puts it in its place."""

import shutil
import time
from dataclasses import asdict, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from msdf.analysis.wording import level, metric_name
from msdf.config.schema import DataConfig
from msdf.errors import UserError
from msdf.exporting import for_transformers
from msdf.exporting.graph import quantize, write_graph
from msdf.exporting.model_card import model_card
from msdf.files import partial_name, read_json, write_json, write_text
from msdf.marks import PAIR_MARK
from msdf.models import saved
from msdf.models.token_arrays import WHOLE, tokenize
from msdf.search.folder import StudyFolder
from msdf.search.snapshot import read_rows
from msdf.search.view import Rows
from msdf.serving.exported import LABELS, Exported, import_extra
from msdf.serving.files import READING_KEYS, metric_of, read_labelled, strings
from msdf.serving.model import Model
from msdf.serving.predictor import Predictor
from msdf.tasks.task import Task

_TOLERANCE = 1e-3  # of a probability, or of a regression's standard deviation
_MOST_ROWS = 2000


def export(path: Path, folder: Path, to: str, int8: bool, rows: Any, trust_code: bool) -> dict[str, Any]:
    if to not in ("onnx", "transformers"):
        raise UserError(f"A model is exported to onnx or transformers, not to '{to}'.")
    if rows is not None and not int8:
        raise UserError("--rows is for measuring --int8, which is not set.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"'{folder}' is not empty. Give an empty or a new folder.")
    if saved.read_card(saved.find_model(path)).is_exported:
        raise UserError(f"'{path}' is exported already. Give its study, or its saved model.")
    model = Predictor(path, trust_code, cpu_only=True)
    native = to == "transformers" and not int8 and for_transformers.is_native(model)
    for package in () if native else ("onnx", "onnxruntime"):
        import_extra(package)
    result: dict[str, Any] = {"folder": str(folder), "to": to, "remote_code": to == "transformers" and not native}
    study, folder = _study_of(model), folder.resolve()
    is_there = folder.exists()  # it may be a mount, in a parent that cannot be written
    scratch = (folder if is_there else folder.parent) / partial_name(folder.name)
    try:
        scratch.mkdir(parents=True)
        result["difference"] = _write(model, scratch, to, native, int8)
        if int8:
            result["int8"] = _to_int8(model, scratch, *_judging_rows(model, study, rows, trust_code))
        write_text(scratch / "README.md", model_card(model, result, _scores(study)))
        result["files"] = sorted(each.name for each in scratch.iterdir())
        if is_there:
            for name in result["files"]:
                shutil.move(scratch / name, folder)
        else:
            scratch.rename(folder)
    except OSError as error:
        raise UserError(f"Cannot write '{folder}': {error.strerror}.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return result


def _write(model: Predictor, folder: Path, to: str, native: bool, int8: bool) -> float:
    """Returns the largest difference from the model's own predictions."""
    tokenizer, pad = Tokenizer.from_str(model.tokenizer.to_str()), model.card.encoder_config.get("pad_token_id")
    # Transformers would never split a padding token, so it must be one that is special already.
    pad = pad if pad in tokenizer.get_added_tokens_decoder() else tokenizer.encode("").ids[-1]
    tokenizer.enable_truncation(model.max_length)
    tokenizer.enable_padding(pad_id=pad, pad_token=tokenizer.id_to_token(pad))
    write_text(folder / saved.TOKENIZER, tokenizer.to_str())
    positive = model.task.saved().get("positive")
    about = {"labels": model.labels, "task": model.task.variant_of or model.task.name(), "threshold": model.threshold}
    about |= {"positive": None if positive is None else model.labels[positive]}
    write_json(folder / LABELS, about | {"max_length": model.max_length, "pad_token_id": pad})
    if to == "transformers":
        for_transformers.write_tokenizer_config(model, folder, str(tokenizer.id_to_token(pad)))
        (for_transformers.write_native if native else for_transformers.write_remote)(model, folder)
    texts = _probing_texts(model, cut=native)
    if native:
        return _difference(model, texts, for_transformers.predict_native(model, folder, texts))
    write_graph(model, folder / saved.GRAPH, texts if int8 else ())
    _write_card(model, folder)
    exported = Exported(folder)
    try:
        together, alone = (
            exported.predict_proba(texts),
            np.vstack([exported.predict_proba([text]) for text in texts[::3]]),
        )
    except Exception as error:  # ONNX Runtime's errors have no common class
        raise _not_the_same("fails on a batch of another shape") from error
    return max(_difference(model, texts, together), _difference(model, texts[::3], alone))


def _write_card(model: Model, folder: Path) -> None:
    """With only what loading needs, and so without the paths of the user's data."""
    job, task = model.card.job, dict(model.card.task)
    task.pop("own", None)
    needed = {
        "data": {key: job["data"][key] for key in READING_KEYS if key in job.get("data", {})},
        "train": {"max_length": model.max_length, "long_texts": model.long_texts},
        "search": {"metric": metric_of(model, replace(model.task, own=None))},
    }
    encoder = {key: model.card.encoder_config.get(key, 0) for key in ("model_type", "type_vocab_size")}
    checksums = {name: saved.checksum(folder / name) for name in (saved.TOKENIZER, saved.GRAPH)}
    card = replace(model.card, job=needed, task=task, encoder_config=encoder, checksums=checksums)
    write_json(folder / saved.CARD, asdict(card))


def _probing_texts(model: Model, cut: bool) -> list[str]:
    """Random words, from none to more than the model reads. With `cut`, only texts that it reads whole."""
    random, longest = np.random.default_rng(0), model.max_length
    sizes = [0, 1, 2, 3, 5, 8, 13, longest // 4, longest // 2, longest, 2 * longest]
    texts = [model.tokenizer.decode(random.integers(model.card.vocabulary_size, size=size).tolist()) for size in sizes]
    if model.paired:
        texts = [PAIR_MARK.join(pair) for pair in zip(texts, texts[1:] + texts[:1], strict=True)]
    whole = list(compress(texts, tokenize(model.tokenizer, texts, WHOLE, model.paired).lengths <= longest))
    return (whole or texts[:1]) if cut else texts


def _difference(model: Model, texts: list[str], found: np.ndarray) -> float:
    difference = float(np.abs(model.predict_proba(texts) - found).max()) / model.task.unit("rmse")
    if not difference <= _TOLERANCE:
        raise _not_the_same(f"differs from the model by {difference:.2g}")
    return difference


def _not_the_same(how: str) -> UserError:
    return UserError(f"The exported model {how}, so nothing was written. Does its head depend on a batch's shape?")


def _study_of(model: Model) -> StudyFolder | None:
    study = StudyFolder(model.folder.absolute().parent)
    return study if model.folder.absolute().name == study.model.name and study.summary.is_file() else None


def _scores(study: StudyFolder | None) -> dict[str, dict[str, float]]:
    summary = read_json(study.summary) if study else {}
    if summary.get("status") != "finished":  # its best trial may be ahead of its model
        return {}
    best = summary["best"]
    scores = {"test": best["test"], "validation": (best.get("average") or best)["validation"]}
    return {split: each for split, each in scores.items() if each}


def _judging_rows(model: Model, study: StudyFolder | None, source: Any, trust_code: bool) -> tuple[Task, Rows | None]:
    if source is not None:
        split, task, _ = read_labelled(model, source, DataConfig(), trust_code)
        assert split.labels is not None
        return task, Rows(list(strings(split.texts)), split.labels)
    own = model.task.own
    task = replace(model.task, own=own if own and own.may_run(trust_code) else None)
    return task, read_rows(study, whole=True).get("validation") if study and study.rows.is_file() else None


def _to_int8(model: Predictor, folder: Path, task: Task, rows: Rows | None) -> dict[str, Any]:
    """Replaces the graph, and measures what that changes."""
    full, graph = Exported(folder), folder / saved.GRAPH
    quantize(graph, model.task.outputs)
    _write_card(model, folder)
    small = Exported(folder)
    if not np.isfinite(small.predict_proba(_probing_texts(model, cut=False))).all():
        raise _not_the_same("gives no numbers in int8")
    if rows is None:
        return {"sentence": "What that changes was not measured, for lack of validation rows: give --rows."}
    chosen, metric = np.random.default_rng(0).permutation(len(rows.texts))[:_MOST_ROWS], metric_of(model, task)
    texts, scores, seconds = [rows.texts[row] for row in chosen], [], []
    for each in (full, small):
        each.predictions(texts[:8])
        began, predictions = time.perf_counter(), each.predictions(texts)
        seconds.append(time.perf_counter() - began)
        scores.append(task.score(rows.labels[chosen], task.padded(predictions))[metric])
    sentence = (
        f"On {len(texts):,} rows, {metric_name(metric)} goes from {level(metric, scores[0])} to "
        f"{level(metric, scores[1])}, at {seconds[0] / seconds[1]:.1f} times the speed of float32."
    )
    if model.card.refit or model.card.job["data"].get("folds"):
        sentence += " The model has trained on its validation rows, where a loss would show less than on new ones."
    measured = {"metric": metric, "rows": len(texts), "float32": scores[0], "int8": scores[1]}
    return measured | {"speedup": seconds[0] / seconds[1], "sentence": sentence}
