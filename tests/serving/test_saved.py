import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import msdf
from msdf.models.saved import save_model


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained.folder, tmp_path / "model")


def change_card(folder, change):
    card = json.loads((folder / "msdf.json").read_text())
    change(card)
    (folder / "msdf.json").write_text(json.dumps(card))


def test_the_folder_is_json_and_safetensors_with_the_full_job(trained):
    assert {path.name for path in trained.folder.iterdir()} == {
        "msdf.json",
        "model.safetensors",
        "tokenizer.json",
        "seen.npy",
    }
    card = json.loads((trained.folder / "msdf.json").read_text())
    assert (card["format"], card["labels"]) == (1, ["fruit", "tool", "weather"])
    assert card["job"]["train"]["lr"] == 2e-3
    assert card["job"]["model"]["num_heads"] == 4


def test_words_that_training_never_saw_keep_their_pretrained_embeddings(trained, model, encoder):
    before = load_file(f"{encoder}/model.safetensors")["embeddings.word_embeddings.weight"]
    after = load_file(trained.folder / "model.safetensors")["encoder.model.embeddings.word_embeddings.weight"]
    changed = {model.tokenizer.id_to_token(index) for index in np.flatnonzero((before != after).any(1))}
    assert changed == {"[CLS]", "[SEP]", *" ".join(trained.texts).split()}
    assert np.abs(np.diff(model.predict_proba(["q", "z"]), axis=0)).max() > 1e-4


def test_a_newer_format_is_refused_whatever_else_it_holds(copy):
    (copy / "msdf.json").write_text('{"format": 2}')
    with pytest.raises(msdf.UserError, match=r"format 2.*Upgrade"):
        msdf.load(copy)


@pytest.mark.parametrize("name", ["msdf.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "one byte"])
def test_a_damaged_file_is_named(copy, name, damage):
    content = (copy / name).read_bytes()
    flipped = content[:-9] + bytes([content[-9] ^ 0x80]) + content[-8:]
    (copy / name).unlink()
    if damage != "missing":
        (copy / name).write_bytes({"empty": b"", "cut": content[: len(content) // 2], "one byte": flipped}[damage])
    with pytest.raises(msdf.UserError, match=name):
        msdf.load(copy)


@pytest.mark.parametrize(
    "change",
    [
        lambda card: card.pop("labels"),
        lambda card: card.update(labels="fruit"),
        lambda card: card["labels"].pop(),
        lambda card: card.update(format="1"),
        lambda card: card["job"].pop("train"),
        lambda card: card["job"]["model"].update(afm="l3"),
        lambda card: card["encoder_config"].update(num_hidden_layers=5),
    ],
)
def test_a_card_that_does_not_fit_is_told_in_one_line(copy, change):
    change_card(copy, change)
    with pytest.raises(msdf.UserError, match=r"\AThe model in .* is damaged: .*\Z"):
        msdf.load(copy)


def test_an_encoders_own_code_needs_trust(copy, model):
    change_card(copy, lambda card: card["job"]["model"].update(trust_remote_code=True))
    with pytest.raises(msdf.UserError, match="--trust-code"):
        msdf.load(copy)
    assert msdf.load(copy, trust_code=True).predict(["fog"]) == model.predict(["fog"])


def test_what_is_no_model_is_told_from_a_study_without_one(tmp_path):
    with pytest.raises(msdf.UserError, match="is not a study's folder"):
        msdf.load(tmp_path / "nothing")
    (tmp_path / "study.json").write_text("{}")
    with pytest.raises(msdf.UserError, match="saved no model yet"):
        msdf.load(tmp_path)


def test_saving_replaces_a_model_whole_or_not_at_all(copy, model):
    with pytest.raises(Exception, match="object"):
        save_model(copy, model.card, {"bad": np.array([None])}, model.tokenizer, None)
    assert msdf.load(copy).labels == model.labels
    weights = {"transposed": np.arange(6.0).reshape(2, 3).T, "scalar": np.array(0.5)}
    save_model(copy, model.card, weights, model.tokenizer, None)
    assert [path.name for path in copy.parent.iterdir()] == ["model"]
    loaded = load_file(copy / "model.safetensors")
    assert (loaded["transposed"].tolist(), loaded["scalar"].tolist()) == ([[0, 3], [1, 4], [2, 5]], 0.5)
