"""How format_1.tar.xz was made. It runs only in a checkout of commit e42e4f1, and the archive is never made again.

PYTHONPATH=platform:. python make_format_1.py EMPTY_FOLDER ARCHIVE
"""

import json
import os
import shutil
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import msdf.running.runner

import msdf
from msdf.config.architectures import BUILT_IN
from tests.support.encoders import FAMILIES, save_encoder
from tests.support.in_process import at, interrupt, starting
from tests.support.samples import sample_rows, write_rows

OWN_HEAD = """import torch

import msdf


class Scaled(msdf.Head):
    class Options(msdf.HeadOptions):
        scale: float = 1.0

    def __init__(self, width, classes, options):
        super().__init__(width, classes, options)
        self.scale, self.classify = options.scale, torch.nn.Linear(4 * width, classes)

    def forward(self, tokens):
        return self.scale * self.classify(torch.cat([tokens.first, tokens.last, tokens.mean(), tokens.max()], 1))
"""
JOB = ["data.train=rows.csv", "model.encoder=encoder", "train.epochs=2", "train.batch_size=16"]
SMALL = {"msdf": {"conv_channels": 8}, "attention_pool": {"hidden_dim": 8}}
SMALL |= {arch: {"filters": 4} for arch in ("cnn", "bigru_cnn", "dpcnn")}
SMALL |= {arch: {"embedding_dim": 8} for arch in ("lstm", "transformer", "gat")}


def tiny(folder, family, layers=1):
    size = {"hidden_size": 8, "num_hidden_layers": layers, "num_attention_heads": 2, "intermediate_size": 8}
    if family == "distilbert":
        size = {"dim": 8, "n_layers": layers, "n_heads": 2, "hidden_dim": 8}
    if family == "modernbert":
        size |= {"local_attention": 8}
    return save_encoder(folder, family, **size, max_position_embeddings=64, initializer_range=0.3)


def studies():
    search = [*JOB, "model.conv_channels=8", "search.trials=4", "recovery.checkpoint_minutes=1e-9"]
    unbroken = msdf.tune(*search, "out=scratch/unbroken")
    last = max(line["number"] for line in unbroken["history"] if line["state"] == "complete")
    with at(last, "finished", interrupt), suppress(KeyboardInterrupt):
        msdf.tune(*search)
    msdf.tune(*search, "out=search", "search.trials=2")
    plan = "ablation.plan={full: {}, plain: {model.arch: cls}, other: {model.encoder: other_encoder}}"
    ablation = [*JOB, plan, "ablation.seeds=2", "ablation.start_from=search", "tracking.register_as=stored"]
    msdf.ablate(*ablation, "out=ablation")
    shutil.rmtree("search/mlartifacts")  # another copy of the package; the ablation has one
    Path("search/mlflow.db").unlink()
    return {"search": search, "unbroken": unbroken["history"], "stopped_in": last, "ablation": ablation}


def models(texts):
    Path("scratch/own.py").write_text(OWN_HEAD)
    deep = tiny("scratch/deep", "bert", layers=4)
    kinds = {arch: {"arch": arch, **SMALL.get(arch, {})} for arch in BUILT_IN}
    for family in FAMILIES.keys() - {"bert"}:
        kinds[family] = {"encoder": tiny(f"scratch/{family}", family, layers=2), **SMALL["msdf"]}
    for layers in ("second_to_last", "sum_all", "sum_last_four", "concat_last_four"):
        kinds[layers] = {"arch": "cls", "encoder": deep, "layers": layers}
    kinds["vcdm_l1"] = {"branches": "vcdm", "afm": "l1", "kept_features": 3, **SMALL["msdf"]}
    kinds["bmha"] = {"branches": "bmha"}
    kinds["own"] = {"arch": "scratch/own.py:Scaled", "scale": 2}
    for name, model in kinds.items():
        msdf.train(*JOB, "train.lr=1e-2", "train.head_lr=1e-2", model=model, out=f"scratch/{name}-study")
        shutil.copytree(f"scratch/{name}-study/model", f"models/{name}")
    return {name: msdf.load(f"models/{name}", trust_code=True).predict_proba(texts).tolist() for name in kinds}


if __name__ == "__main__":
    archive = Path(sys.argv[2]).absolute()
    os.chdir(sys.argv[1])
    msdf.running.runner.starting = starting
    rows = sample_rows(240)
    rows += [(text.upper(), label) for text, label in rows[:30]]
    rows += [(text.replace(" ", "  "), label) for text, label in rows[30:60]]
    write_rows("rows.csv", rows)
    tiny("encoder", "bert")
    tiny("other_encoder", "distilbert")
    texts = [
        "",
        "apple",
        "Zebra 42, unseen!",
        "雨",
        "rain and snow " * 40,
        *(text for text, _ in sample_rows(8, seed=1)),
    ]
    expected = studies() | {"texts": texts, "models": models(texts)}
    Path("expected.json").write_text(json.dumps(expected))
    shutil.rmtree("scratch")
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(".", filter=lambda member: None if member.name.endswith(("__pycache__", "ray.log")) else member)
