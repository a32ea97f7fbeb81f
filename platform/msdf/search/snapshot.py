"""A study's folder as a StudyView, with no need for its data files or its encoder."""

from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from msdf.config.schema import Job, ModelConfig
from msdf.data.corpus import Corpus
from msdf.files import read_json, replacing
from msdf.pairs import PAIR_MARK, SHOWN_MARK
from msdf.search.folder import StudyFolder
from msdf.search.view import Rows, Status, StudyView, Trial, Variant, best_of, in_plan
from msdf.tasks.task import load_task

_SHOWN_CHARACTERS = 500


def save_rows(folder: StudyFolder, corpus: Corpus) -> None:
    """The evaluation rows, as far as the report shows them."""
    tables = [
        pa.table(
            {
                "split": [name] * len(split),
                "text": pc.replace_substring(
                    pc.utf8_slice_codeunits(split.texts, 0, _SHOWN_CHARACTERS), PAIR_MARK, SHOWN_MARK
                ),
                "label": split.labels.tolist(),  # a task may have several numbers for a row
            }
        )
        for name, split in corpus.splits.items()
        if name != "train" and split.labels is not None
    ]
    with replacing(folder.rows) as scratch:
        pq.write_table(pa.concat_tables(tables), scratch)


def _rows(folder: StudyFolder) -> dict[str, Rows]:
    table = pq.ParquetFile(folder.rows).read()
    parts = {name: table.filter(pc.equal(table["split"], name)) for name in ("validation", "test")}
    return {
        name: Rows(part["text"].to_pylist(), np.array(part["label"].to_pylist()))
        for name, part in parts.items()
        if len(part)
    }


def snapshot(folder: StudyFolder, trials: list[Trial], status: str | None = None) -> StudyView:
    header = folder.header()
    # The model's keys are taken on trust: checking them would run a user's own head.
    model = ModelConfig.model_construct(**header["job"].pop("model"))
    job = Job.model_validate(header["job"]).model_copy(update={"model": model})
    variants = {fields["name"]: Variant(**fields) for fields in header["variants"]}
    named = next((trial for trial in trials if trial.number == header["winner"]), None)
    winner = named or best_of((trial for trial in trials if trial.confirms is None), job.search.metric)
    saved = header["model"] if winner and header.get("model", {}).get("trial") == winner.number else {}
    return StudyView(
        out=folder.out,
        kind=header["kind"],
        status=cast(Status, status or header["status"]),
        job=job,
        task=load_task(header["labels"], header.get("task")),
        data=header["data"],
        trials=in_plan(trials, {key: variants[name] for key, name in header["runs"].items()}) if variants else trials,
        winner=winner,
        rows=_rows(folder),
        baseline=read_json(folder.baseline) if folder.baseline.exists() else {},
        frozen=read_json(folder.frozen) if folder.frozen.exists() else {},
        variants=list(variants.values()),
        swept=header["swept"],
        average=saved.get("average"),
        refit=saved.get("refit", False),
    )
