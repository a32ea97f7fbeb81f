import pytest

from tests.data.samples import as_csv, load


@pytest.fixture
def write(tmp_path):
    """Write text, bytes or (text, label) rows, and give the path."""

    def write(content, name="train.csv", encoding="utf-8"):
        text = as_csv(content) if isinstance(content, list) else content
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode(encoding) if isinstance(text, str) else text)
        return str(path)

    return write


@pytest.fixture
def clean(write):
    return load(write(as_csv(), "clean.csv"))


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    """The library, kept off the network and out of the user's cache."""
    import datasets

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets
