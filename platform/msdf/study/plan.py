"""Everything that can be settled, and every mistake that can be found, before Ray starts."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from msdf.config.paths import lasting_directory
from msdf.config.plugins import is_plugin, source_of
from msdf.config.request import Request
from msdf.config.schema import Job
from msdf.config.secrets import public
from msdf.data.loading import load_corpus
from msdf.study.materials import Materials
from msdf.study.proposer import Proposer, trial_settings
from msdf.study.view import refuse_namesakes


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@dataclass(frozen=True)
class Plan:
    request: Request
    materials: Materials
    proposer: Proposer

    @property
    def job(self) -> Job:
        return self.request.job

    @cached_property
    def head_sources(self) -> dict[str, str]:
        return {arch: source_of(arch) for arch in self.proposer.archs if is_plugin(arch)}

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What makes trials comparable, under the names that a refusal to resume will use."""
        comparable = self.proposer.identity()
        folders = [view.encoder.choice.encoder for view in self.materials.encoders.values()]
        refuse_namesakes([*self.head_sources, *filter(os.path.isdir, folders)])
        contents = {
            f"the code of {Path(arch).name}": _digest(source)[:12] for arch, source in self.head_sources.items()
        } | {f"the files of {Path(name).name}": view.encoder.revision for name, view in self.materials.encoders.items()}
        return {
            "the command": self.proposer.kind,
            "the data": self.materials.corpus.fingerprint,
            "seed": self.job.seed,
            "search.metric": self.job.search.metric,
            **comparable,
            **contents,
        }

    @cached_property
    def out(self) -> Path:
        if self.job.out:
            return lasting_directory() / os.path.expanduser(self.job.out)
        settings = public(self.job.settings("search", "ablation", "tracking")) | self.identity
        del settings["ablation.split"], settings["ablation.metric"]  # they read the same runs in another way
        settings |= {"variants": [vars(variant) for variant in self.proposer.variants], "trials": self.proposer.budget}
        digest = _digest(json.dumps(settings, sort_keys=True))
        stem = re.sub(r"[^\w-]+", "-", Path(self.job.data.train or "").stem).strip("-")[:40]
        return lasting_directory() / "runs" / f"{stem}-{self.proposer.kind}-{digest[:8]}"

    @property
    def worker_memory(self) -> float:
        """Bytes that a CPU slot needs: its processes, five copies of the weights, and a batch's activations."""
        first = self.proposer.first
        view, train = self.materials.of(first.model), first.train
        config = view.encoder.config
        tokens = (train.micro_batch_size or train.batch_size) * min(train.max_length or 0, view.length_covering(0.75))
        weights = view.encoder.layer_parameters + len(view.tokens_in_use) * config.hidden_size
        return 1.5e9 + 4 * (5 * weights + 24 * tokens * config.hidden_size * config.num_hidden_layers)

    def outline(self) -> dict[str, Any]:
        """What `msdf check --json` prints."""
        first = self.proposer.first
        view = self.materials.of(first.model)
        lengths = {name: view.length_covering(share) for name, share in (("median", 0.5), ("p95", 0.95), ("max", 1))}
        report = asdict(self.materials.corpus.report)
        report["notes"] += [note for each in self.materials.encoders.values() for note in each.notes]
        return {
            "command": self.proposer.kind,
            "out": str(self.out),
            "data": report | {"source": self.job.data.train, "fingerprint": self.materials.corpus.fingerprint},
            "tokens": lengths
            | {"max_length": first.train.max_length, "cut": view.share_cut(first.train.max_length or 0)},
            "trials": self.proposer.budget,
            "metric": self.job.search.metric,
            "first_trial": trial_settings(first),
            **self.proposer.outline(),
        }


def make_plan(request: Request, make_proposer: Callable[[Request, Materials], Proposer]) -> Plan:
    materials = Materials(load_corpus(request.job.data, request.job.seed, request.tables))
    return Plan(request, materials, make_proposer(request, materials))
