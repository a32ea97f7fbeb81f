import csv
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import msdf
from msdf.config.documents import SHIPPED
from tests.support.processes import Command, free_port, is_listening
from tests.support.samples import TOPICS, sample_rows, write_rows
from tests.support.whole import assert_whole


@pytest.mark.skipif(not shutil.which("curl"), reason="the page uses curl")
@pytest.mark.slow
def test_the_walkthrough_leads_from_a_file_to_a_served_and_an_exported_model(encoder, tmp_path):
    page, port = (SHIPPED / "docs/walkthrough.md").read_text(), free_port()
    *steps, serve, ask, export = re.findall(r"```sh\n(.*?)```", page.replace("5001", str(port)), re.S)
    (tmp_path / "reviews.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    shutil.copytree(encoder, tmp_path / "sentence-transformers/all-MiniLM-L6-v2")  # a folder wins over a hub name
    write_rows(tmp_path / "reviews.csv", sample_rows())
    (tmp_path / "new.csv").write_text("text\napple pear plum\nrain and snow and fog\n")
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1", "no_proxy": "*"}

    def shell(line):
        return Command("/bin/sh", "-c", line, cwd=tmp_path, env=env)

    for step in (*steps, export):
        with shell(step) as command:
            assert command.wait() == 0
    assert_whole(tmp_path / "runs/reviews", 6)
    with (tmp_path / "labels.csv").open() as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["fruit", "weather"]
    assert msdf.load(tmp_path / "reviews-onnx").predict(["apple pear plum"]) == ["fruit"]
    with shell(serve) as server:
        server.until(lambda: is_listening(port))
        with shell(ask) as client:
            assert client.wait() == 0
            assert json.loads(client.output)["predictions"][0]["label"] in TOPICS
