import functools
import gc
import os
import shutil

import pytest

from msdf.environment import NO_TELEMETRY
from tests.support.samples import sample_rows, write_rows

pytest.register_assert_rewrite("tests.support.whole")
os.environ.update(NO_TELEMETRY | {"AWS_EC2_METADATA_DISABLED": "true"})
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more, and idle threads spin
if not os.path.exists("/dev/nvidiactl"):
    os.environ["TRITON_INTERPRET"] = "1"  # the GPU's kernels then run in NumPy. Triton reads this as it is imported.
for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
    os.environ.pop(name, None)


def pytest_collection_modifyitems(items):
    """The files that start Ray go first, so that the workers end together."""
    items.sort(key=lambda item: not (item.path.parent.name == "runtime" or item.path.stem == "test_walkthrough"))
    gc.freeze()  # each trial collects garbage, and would walk every library's objects


@pytest.fixture(scope="module", autouse=True)
def copied_stores(request, tmp_path_factory):
    """A new MLflow store takes seconds to migrate, so all but the tests of stores copy one."""
    if request.path.stem == "test_stores":
        yield
        return
    from msdf.tracking import store

    create, template = store._create, tmp_path_factory.getbasetemp() / "template.db"

    def copying(path):
        if not store.is_made(path):
            create(template)
            gc.freeze()
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(template, path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "_create", copying)
        yield


@pytest.fixture(scope="session")
def encoder_of(tmp_path_factory):
    from tests.support.encoders import save_encoder

    return functools.cache(lambda family: save_encoder(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """Shallow, as most tests train it."""
    from tests.support.encoders import save_encoder

    return save_encoder(tmp_path_factory.mktemp("shallow"), num_hidden_layers=2)


@pytest.fixture(scope="session")
def sample_file(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("sample") / "sample.csv", sample_rows())


@pytest.fixture(scope="session")
def quick(encoder, sample_file):
    """Overrides for a study whose trials take a fraction of a second."""
    return [f"data.train={sample_file}", f"model.encoder={encoder}", "train.epochs=2", "train.batch_size=16"]


@pytest.fixture(scope="session")
def deep(quick, encoder, encoder_of):
    """The same with four layers, which some settings need."""
    return [setting.replace(encoder, encoder_of("bert")) for setting in quick]


@pytest.fixture
def in_process(monkeypatch):
    from tests.support.in_process import starting

    monkeypatch.setattr("msdf.runtime.runner.starting", starting)
