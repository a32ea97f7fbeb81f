"""A user's own head that misbehaves on request. Whatever `fault` says, it computes the same thing while it works."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

import msdf

AT_STEP = 25  # after an evaluation and after a checkpoint, in a trial of 30 steps


class Options(msdf.HeadOptions):
    fault: str = "none"  # what follows a dash only tells trials apart
    marks: str = ""  # a folder through which the head and the test talk


class Faulty(msdf.Head):
    Options = Options

    def __init__(self, width, classes, options):
        super().__init__(width, classes, options)
        self.layers = nn.Sequential(nn.Dropout(options.dropout or 0.0), nn.Linear(width, classes))
        self.unused = nn.Linear(width, classes)
        self.name, self.marks, self.steps = options.fault, Path(options.marks), 0

    def forward(self, tokens):
        logits = self.layers(tokens.first)
        team = torch.distributed.is_initialized()
        rank, fault = torch.distributed.get_rank() if team else 0, self.name.partition("-")[0]
        with (self.marks / f"{self.name}.{'train' if self.training else 'eval'}").open("a") as calls:
            print(len(logits), os.getpid(), os.getppid(), file=calls)
        if not self.training:
            (self.marks / "threads").write_text(str(torch.get_num_threads()))  # the driver's, in the end
            return logits
        self.steps += 1
        if fault == "nan":
            return logits * float("nan")
        if fault == "raise" and rank == team:  # in a team, only the second worker
            print("about to fail near", os.environ.get("MLFLOW_TRACKING_URI"))
            raise ValueError(f"a bug in the head, near {os.environ.get('MLFLOW_TRACKING_URI')}")
        if fault == "huge" or (fault == "large" and len(logits) > 4):
            torch.empty(1 << 55)
        if fault == "crowded":  # the process of the trial that waits has all the memory
            while not (self.marks / "wait.waiting").exists():
                time.sleep(0.05)
            if (self.marks / "wait.train").read_text().split()[1] != str(os.getpid()):
                raise torch.OutOfMemoryError("CUDA out of memory")
        if self.steps == AT_STEP:
            self._interrupt(fault)
        return logits

    def _interrupt(self, fault):
        if fault == "hang":
            signal.pause()
        if fault == "die" and not (self.marks / "died").exists():
            (self.marks / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "wait":
            (self.marks / f"{self.name}.waiting").write_text(str(os.getppid()))
            while not any((self.marks / f"{name}.go").exists() for name in ("all", self.name)):
                time.sleep(0.05)
