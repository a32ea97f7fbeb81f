"""msdf removes only files that it wrote."""

import json
import shutil

import pytest

import msdf

pytestmark = pytest.mark.usefixtures("in_process")
THEIRS = [
    "predictions/2027-01-02.csv",
    "predictions/2027-test.npy",
    "predictions/1-notes.txt",
    "predictions/0-validation.csv",
    "predictions/01-test.npy",
    "predictions/7up/menu.txt",
    "weights/1.bin",
    "weights/2027.safetensors",
    "checkpoints/0-mine.pt",
    "checkpoints/3rd-try.pt",
    "model/README.md",
    "model/onnx/tokenizer.json",
    "notes/.partial-0123abcd-draft",
    ".partial-results.csv",
]


def test_a_users_files_outlast_resuming_a_new_winner_and_a_restore(quick, tmp_path):
    out, backup = tmp_path / "out", tmp_path / "backup"
    job = [
        *quick,
        "model.arch=cls",
        "search.prune=false",
        "search.average=0",
        f"recovery.storage={backup}",
        f"out={out}",
    ]
    job = [{"train": {"head_lr": 1e-9, "lr": 1e-9}}, *job, "search.space={train.lr: [3e-3], train.head_lr: [3e-3]}"]
    assert msdf.tune(*job, "search.trials=1")["model_trial"] == 0
    for path in [*(out / name for name in THEIRS), backup / "out/predictions/left-here.csv"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")

    assert msdf.tune(*job, "search.trials=3")["model_trial"] > 0
    assert [name for name in THEIRS if not (out / name).exists()] == []
    assert not (out / "weights/0.safetensors").exists()

    shutil.rmtree(out)
    msdf.tune(*job, "search.trials=3")
    kept = [name for name in [*THEIRS, "predictions/left-here.csv"] if ".partial" not in name]
    assert [name for name in kept if not ((out / name).exists() and (backup / "out" / name).exists())] == []


@pytest.mark.parametrize(
    "content", ["{}", "[1]", "", "not JSON", "[" * 5000, json.dumps({"format": "csv", "id": 1}), '{"format": 1}']
)
def test_another_programs_study_json_is_refused_and_its_folder_left_alone(quick, tmp_path, content):
    (tmp_path / "study.json").write_text(content)
    (tmp_path / "summary.json").write_text(content)
    for verb in (
        lambda: msdf.tune(*quick, out=tmp_path),
        lambda: msdf.ablate(*quick, f"ablation.start_from={tmp_path}"),
        lambda: msdf.report(tmp_path),
        lambda: msdf.ui(tmp_path),
    ):
        with pytest.raises(msdf.UserError, match=r"study\.json is another program's"):
            verb()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(
        ["study.json", "summary.json"], content
    )
