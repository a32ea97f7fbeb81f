"""An encoder from a hub on loopback, whose main branch moves on."""

import hashlib
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.encoders import save_encoder
from tests.support.processes import Command

FIRST, SECOND = "a" * 40, "b" * 40
SCRIPT = """
import json, pathlib, shutil, sys
sys.path.append({checkout!r})

import msdf, msdf.runtime.runner, tests.support.in_process
msdf.runtime.runner.starting = tests.support.in_process.starting
job = [*{quick}, "model.encoder=owner/tiny", "model.arch=cls", "train.epochs=1"]
default = msdf.train(*job)
backed_up = [*job, "out=named", "recovery.storage=backup", "search.prune=false"]
msdf.tune(*backed_up, "search.trials=1")

pathlib.Path("moved").touch()
shutil.rmtree("cache")
assert msdf.train(*job)["out"] == default["out"]
msdf.tune(*backed_up, "search.trials=2")
shutil.rmtree("named")
assert msdf.tune(*backed_up, "search.trials=3")["trials"]["complete"] == 3
assert msdf.train(default["out"] + "/trials/0.yaml", "out=again")["best"]["validation"] == default["best"]["validation"]
assert msdf.train(*job, "out=new")["best"]["validation"] != default["best"]["validation"]
"""


@pytest.mark.slow
def test_a_study_goes_on_with_its_recorded_commit_and_asks_for_no_conversion(quick, tmp_path):
    commits, asked = {}, []
    for commit, spread in ((FIRST, 0.1), (SECOND, 0.2)):
        folder = commits[commit] = Path(save_encoder(tmp_path / commit, initializer_range=spread))
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            file = re.fullmatch(r"/owner/tiny/resolve/(\w+)/(.+)", self.path)
            commit = file[1] if file and file[1] != "main" else SECOND if (tmp_path / "moved").exists() else FIRST
            path = file and commits[commit] / file[2]
            found = path and path.exists()
            body = path.read_bytes() if found else b"{}"
            self.send_response(200 if found else 404)
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for name, value in (headers | ({} if found else {"X-Error-Code": "EntryNotFound"})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": "cache", "HF_HUB_OFFLINE": "0"}
        script = SCRIPT.format(quick=quick, checkout=str(Path(__file__).parents[2]))
        with Command(sys.executable, "-c", script, env=env, cwd=tmp_path) as program:
            assert program.wait() == 0
        hub.shutdown()
    for out, commit in {"named": FIRST, "again": FIRST, "new": SECOND}.items():
        assert json.loads((tmp_path / out / "model/msdf.json").read_text())["encoder_revision"] == commit
    # A conversion begins by reading the model's page and its discussions.
    assert [path for path in asked if not re.search("/resolve/|/tree/", path)] == []
