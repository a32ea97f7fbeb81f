"""`msdf export`: writes the folder, checks it against the model, and only then puts it in its place."""

import shutil
from dataclasses import asdict, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from msdf.config.schema import DataConfig
from msdf.errors import UserError
from msdf.exporting import for_transformers
from msdf.exporting.cascade import add_cascade, choose_texts
from msdf.exporting.change import describe_change, judging_rows, measure_change
from msdf.exporting.graph import write_graph
from msdf.exporting.int8 import write_int8
from msdf.exporting.model_card import model_card
from msdf.files import partial_name, read_json, write_json, write_text
from msdf.marks import PAIR_MARK
from msdf.models import saved
from msdf.models.token_arrays import WHOLE, tokenize
from msdf.search.folder import StudyFolder
from msdf.search.snapshot import read_rows
from msdf.serving.exported import LABELS, Exported, import_extra
from msdf.serving.files import READING_KEYS, metric_of
from msdf.serving.model import Model
from msdf.serving.predictor import Predictor

_TOLERANCE = 1e-3  # of a probability, or of a regression's standard deviation


def export(
    path: Path, folder: Path, to: str, int8: bool, cascade: Any, rows: Any, config: DataConfig, trust_code: bool
) -> dict[str, Any]:
    if to not in ("onnx", "transformers"):
        raise UserError(f"A model is exported to onnx or transformers, not to '{to}'.")
    exact = not int8 and cascade is None
    if rows is not None and exact:
        raise UserError("--rows is for measuring --int8 or --cascade, and neither is set.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"'{folder}' is not empty. Give an empty or a new folder.")
    if saved.read_card(saved.find_model(path)).is_exported:
        raise UserError(f"'{path}' is exported already. Give its study, or its saved model.")
    model = Predictor(path, trust_code, cpu_only=True)
    native = to == "transformers" and exact and for_transformers.is_native(model)
    for package in () if native else ("onnx", "onnxruntime"):
        import_extra(package)
    result: dict[str, Any] = {"folder": str(folder), "to": to, "remote_code": to == "transformers" and not native}
    study, folder = _study_of(model), folder.resolve()
    stored = read_rows(study, whole=True) if study and not exact and study.rows.is_file() else {}
    task, judged = judging_rows(model, stored.get("validation"), rows, config, trust_code)
    if model.card.job["data"].get("folds"):
        stored.pop("validation", None)  # they are the training rows
    unseen = [*stored.values(), None if rows is None else judged]
    scored = (text for each in unseen if each for text in each.texts)
    texts = [] if cascade is None else choose_texts(model, cascade, config, scored)
    is_there = folder.exists()  # it may be a mount, in a parent that cannot be written
    scratch = (folder if is_there else folder.parent) / partial_name(folder.name)
    try:
        scratch.mkdir(parents=True)
        result["difference"] = _write(model, scratch, to, native)
        if not exact:
            plain = Exported(scratch)
            quick, share = _speed_up(model, plain, int8, texts)
            result["change"] = describe_change(int8, share, measure_change(model, plain, quick, task, judged))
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


def _write(model: Predictor, folder: Path, to: str, native: bool) -> float:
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
    write_graph(model, model.build(packed=False), folder / saved.GRAPH)
    exported = _open_graph(model, folder)
    try:
        together, alone = (
            exported.predict_proba(texts),
            np.vstack([exported.predict_proba([text]) for text in texts[::3]]),
        )
    except Exception as error:  # ONNX Runtime's errors have no common class
        raise _not_the_same("fails on a batch of another shape") from error
    return max(_difference(model, texts, together), _difference(model, texts[::3], alone))


def _speed_up(model: Predictor, plain: Exported, int8: bool, texts: list[str]) -> tuple[Exported, float | None]:
    """Replaces the graph, and opens the new one. With `texts` for a cascade, also gives the share that it answers."""
    folder, quick, share, probing = plain.folder, plain, None, _probing_texts(model, cut=False)
    if int8:
        write_int8(model, folder / saved.GRAPH, probing)
        quick = _open_graph(model, folder)
    if texts:
        share = add_cascade(quick, texts, folder / saved.GRAPH)
        quick = _open_graph(model, folder)
    if not np.isfinite(quick.predict_proba(probing)).all():
        raise _not_the_same("gives no numbers")
    return quick, share


def _open_graph(model: Model, folder: Path) -> Exported:
    """Writes its card first, with only what loading needs, and so without the paths of the user's data."""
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
    return Exported(folder)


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
