"""The docs' own example, run as it stands there."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import msdf
from msdf import plugins
from msdf.models.heads.options import BUILT_IN
from tests.serving.studies import command

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
HEAD, CHECK = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
TUNE, ABLATE, PREDICT = (shlex.split(line)[1:] for line in re.findall(r"^msdf .*", PAGE, re.MULTILINE))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, sample_file):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plugins, "_carried", {})
    shutil.copy(sample_file, "reviews.csv")
    Path("top_k.py").write_text(HEAD)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The head in a package that passes it on under another name, and whose modules import each other."""
    (folder := tmp_path / "site" / "my_heads").mkdir(parents=True)
    (folder / "__init__.py").write_text("from .pooling import TopK as Mine\n")
    (folder / "defaults.py").write_text("K = 2\n")
    (folder / "pooling.py").write_text("from .defaults import K\n" + HEAD.replace("int = 3", "int = K"))
    monkeypatch.syspath_prepend(folder.parent)
    yield "my_heads:Mine"
    for name in [name for name in sys.modules if name.startswith("my_heads")]:
        del sys.modules[name]


def run(*arguments):
    result = command(*arguments)
    assert result.code == 0, result.err
    return json.loads(next(Path("runs").glob("*/summary.json")).read_text())


def test_search_and_predict(encoder):
    summary = run(*TUNE, f"model.encoder={encoder}", "train.epochs=1", "search.trials=3", "search.prune=false")
    losses = {line["params"]["model.k"]: line["validation"]["loss"] for line in summary["history"]}
    assert len(set(losses.values())) == len(losses) > 1
    expected = command(*PREDICT)
    assert len(expected.rows) == 300
    assert msdf.load("runs/k", trust_code=True).model.head.k == summary["best"]["params"]["model.k"]

    Path("top_k.py").write_text("raise SystemExit")
    assert command(*PREDICT).out == expected.out
    Path("runs/k/model/head.py").write_text("open('ran', 'w')")
    assert "--trust-code" in command(*PREDICT[:-1]).err
    assert not Path("ran").exists()


def test_ablation_with_the_head_in_a_file_and_in_a_package(encoder, package):
    plan = f'{ABLATE[-1][:-1]}, packaged: {{model.arch: "{package}", model.k: 3}}}}'
    summary = run(*ABLATE[:-1], plan, f"model.encoder={encoder}", "train.epochs=1", "ablation.seeds=1")
    losses = {line["variant"]: line["validation"]["loss"] for line in summary["history"]}
    assert losses["mine"] == losses["packaged"] != losses["cls"]


def test_the_example_keeps_the_contract():
    exec(CHECK)
    Path("top_k.py").write_text(HEAD.replace("-torch.inf", "0"))
    with pytest.raises(AssertionError, match="depend on padding"):
        exec(CHECK)


def test_a_packages_head_travels_as_the_module_that_defines_it(package):
    msdf.testing.check_head(package)
    plugins.carry("elsewhere:Mine", plugins.source_of(package))
    carried = plugins.import_object("elsewhere:Mine")
    assert carried is not plugins.import_object(package)
    assert carried.Options().k == 2


@pytest.mark.parametrize(
    ("arch", "source", "cause"),
    [
        ("top_k.py:Topk", HEAD, "no class 'Topk'. It defines TopK"),
        ("other.py:TopK", HEAD, "No such file"),
        ("not_installed:TopK", HEAD, "written FILE.py:Class"),
        ("top_k.py:TopK", "def broken(:", r"SyntaxError.*line 1"),
        ("top_k.py:TopK", "class TopK: pass", "subclass of msdf.Head"),
        ("top_k.py:TopK", HEAD.replace("k: int", "layers: int"), "another name for its option: model.layers"),
    ],
    ids=range(6),
)
def test_a_head_that_cannot_be_loaded_is_told_before_training(arch, source, cause):
    Path("top_k.py").write_text(source)
    with pytest.raises(msdf.UserError, match=cause):
        msdf.check("data.train=reviews.csv", f"model.arch={arch}")


def test_the_page_names_every_head_and_option():
    names = {*BUILT_IN, *(name for options, _ in BUILT_IN.values() for name in options.model_fields)}
    assert {name for name in names if f"`{name}`" not in PAGE} == set()
