"""Figures are printed and written as they come, so that a run that is cut short leaves what it had."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Figures:
    file: Path | None

    def add(self, what: str, **figures: object) -> None:
        rounded = {key: float(f"{each:.4g}") if isinstance(each, float) else each for key, each in figures.items()}
        print(line := json.dumps({"what": what} | rounded), flush=True)
        if self.file:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with self.file.open("a") as file:
                print(line, file=file)


def parse(parser: argparse.ArgumentParser, name: str) -> tuple[argparse.Namespace, Figures]:
    parser.add_argument("--out", type=Path, help=f"a folder, whose {name}.jsonl gets the figures")
    arguments = parser.parse_args()
    return arguments, Figures(arguments.out and arguments.out / f"{name}.jsonl")
