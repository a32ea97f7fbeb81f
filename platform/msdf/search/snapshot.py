"""A study's folder as a StudyView, with no need for its data files or its encoder."""

from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from msdf.config.schema import Job, ModelConfig
from msdf.data.corpus import Corpus
from msdf.files import read_json, replacing
from msdf.marks import shown
from msdf.search.folder import StudyFolder
from msdf.search.view import Rows, Status, StudyView, Trial, Variant, best_of, in_plan
from msdf.tasks.task import load_task

_SHOWN_CHARACTERS = 500


def save_rows(folder: StudyFolder, corpus: Corpus) -> None:
    """The evaluation rows. `text` is as far as the report shows one, and `whole` is there where that is not all."""

    def table(name: str, texts: pa.Array, labels: np.ndarray) -> pa.Table:
        short = pa.array(map(shown, pc.utf8_slice_codeunits(texts, 0, _SHOWN_CHARACTERS).to_pylist()), texts.type)
        whole = pc.if_else(pc.equal(short, texts), None, texts)
        return pa.table({"split": [name] * len(texts), "text": short, "label": labels.tolist(), "whole": whole})

    scored = ((name, split) for name, split in corpus.splits.items() if name != "train")
    tables = [table(name, split.texts, split.labels) for name, split in scored if split.labels is not None]
    with replacing(folder.rows) as scratch:
        pq.write_table(pa.concat_tables(tables), scratch)


def read_rows(folder: StudyFolder, whole: bool = False) -> dict[str, Rows]:
    """A study of 0.1.0 has only the shown part of each text. If that may be a cut one, it has no `whole` rows."""
    file = pq.ParquetFile(folder.rows)
    has_whole = whole and "whole" in file.schema_arrow.names
    table = file.read(["split", "text", "label", *["whole"] * has_whole])
    texts = pc.coalesce(table["whole"], table["text"]) if has_whole else table["text"]
    if whole and not has_whole and pc.max(pc.utf8_length(texts)).as_py() >= _SHOWN_CHARACTERS:
        return {}
    rows = {name: pc.equal(table["split"], name) for name in ("validation", "test")}
    return {
        name: Rows(texts.filter(at).to_pylist(), np.array(table["label"].filter(at).to_pylist()))
        for name, at in rows.items()
        if pc.any(at).as_py()
    }


def snapshot(folder: StudyFolder, trials: list[Trial], status: str | None = None) -> StudyView:
    header = folder.header()
    # The model's keys are taken on trust: checking them would run a user's own head.
    model = ModelConfig.model_construct(**header["job"].pop("model"))
    job = Job.model_validate(header["job"]).model_copy(update={"model": model})
    variants = {fields["name"]: Variant(**fields) for fields in header["variants"]}
    task, planned = load_task(header["labels"], header.get("task")), trials
    if variants:
        planned = in_plan(trials, {key: variants[name] for key, name in header["runs"].items()})
    named = next((trial for trial in trials if trial.number == header["winner"]), None)
    winner = named or best_of((trial for trial in trials if trial.confirms is None and not trial.tuning), job.metric)
    saved = header["model"] if winner and header.get("model", {}).get("trial") == winner.number else {}
    return StudyView(
        out=folder.out,
        kind=header["kind"],
        status=cast(Status, status or header["status"]),
        job=job,
        task=task,
        data=header["data"],
        trials=[trial for trial in planned if not trial.tuning],
        tuning=[trial for trial in planned if trial.tuning],
        winner=winner,
        rows=read_rows(folder),
        baseline=read_json(folder.baseline) if folder.baseline.exists() else {},
        frozen=read_json(folder.frozen) if folder.frozen.exists() else {},
        variants=list(variants.values()),
        swept=header["swept"],
        average=saved.get("average"),
        refit=saved.get("refit", False),
    )
