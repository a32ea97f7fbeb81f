"""Every verb's seconds, as a whole process and as a call in a Python process that has made its imports.

python -m benchmarks.verbs LABELLED_FILE [...] [--encoder NAME]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msdf
from msdf.environment import silence_telemetry

STUDIES = {
    "train": [],
    "tune": ["search.trials=6"],
    "ablate": ["ablation.seeds=2", "ablation.plan={msdf: {}, cls: {model.arch: cls}}"],
}


def from_shell(verb: str, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "msdf", verb, *arguments], check=True, capture_output=True)


def from_python(verb: str, *arguments: str) -> None:
    getattr(msdf, verb)(*arguments, **{"quiet": True} if verb in STUDIES else {})


def time_verbs(call, file: str, encoder: str) -> dict[str, float]:
    job, seconds = [f"data.train={file}", f"model.encoder={encoder}", "train.epochs=1"], {}
    with tempfile.TemporaryDirectory() as scratch:
        commands = {verb: [*job, *more, f"out={scratch}/{verb}"] for verb, more in STUDIES.items()}
        commands = {"check": job, **commands, "predict": [f"{scratch}/train", file], "report": [f"{scratch}/tune"]}
        for verb, arguments in commands.items():
            started = time.perf_counter()
            call(verb, *arguments)
            seconds[verb] = time.perf_counter() - started
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--encoder", default="google/bert_uncased_L-2_H-128_A-2")
    arguments = parser.parse_args()
    silence_telemetry()
    with tempfile.TemporaryDirectory() as scratch:  # makes the imports
        small = [f"data.train={arguments.files[0]}", "data.max_rows=100", f"model.encoder={arguments.encoder}"]
        from_python("train", *small, f"out={scratch}")
    for file in arguments.files:
        for call in (from_shell, from_python):
            seconds = time_verbs(call, file, arguments.encoder)
            print(Path(file).name, call.__name__, *(f"{verb} {each:.2f}" for verb, each in seconds.items()), flush=True)


if __name__ == "__main__":
    main()
