"""MSDF's head as a plugin, which is how a benchmark gets code into the workers: it notes when each one is at work."""

import os
import time
from pathlib import Path

from msdf.models.heads.msdf import Msdf
from msdf.models.heads.options import MsdfOptions
from msdf.training.learner import Learner


class Timed(Msdf):
    Options = MsdfOptions


def _noting(method):
    def noted(*arguments):
        started, result = time.time(), method(*arguments)
        with Path(os.environ["WORK_NOTES"], str(os.getpid())).open("a") as notes:
            print(started, time.time(), file=notes)
        return result

    return noted


Learner.update, Learner._map = _noting(Learner.update), _noting(Learner._map)
