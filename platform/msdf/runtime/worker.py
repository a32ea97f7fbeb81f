"""What a Ray Train worker runs: trial after trial, each stepped by its Tune trial's calls."""

import gc
import io
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
import torch

from msdf import plugins
from msdf.config.schema import make_job
from msdf.config.secrets import redact
from msdf.errors import Crowded, TrialFailed, UserError, WorkerLost, first_line
from msdf.training.allocator import keep_freed_memory
from msdf.training.distributed import DistributedContext
from msdf.training.folds import FoldedRun, make_run
from msdf.training.inputs import Inputs
from msdf.training.learner import is_out_of_memory
from msdf.training.trial import Diverged, TrialRun

if TYPE_CHECKING:
    from msdf.search.controller import TrialSpec

_HEARTBEAT_S = 0.5
_STEPS_AT_ONCE = 10  # between looks at the checkpoint's timer, and on a GPU at the loss


class Worker:
    """The calls that a worker group answers. Each of its workers gets every call, and rank 0's reply counts."""

    def __init__(
        self,
        inputs: dict[str, Inputs],
        context: DistributedContext,
        heartbeat: Callable[[float], None],
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> None:
        self.inputs, self.context, self.heartbeat, self.is_stopping = inputs, context, heartbeat, is_stopping
        self.run: TrialRun | FoldedRun

    def start(self, spec: "TrialSpec", checkpoint: bytes | None) -> None:
        self._reported = self._saved = time.monotonic()
        vars(self).pop("run", None)
        gc.collect()  # the last trial's tensors sit in reference cycles
        self.spec, self.job = spec, make_job(spec["settings"])
        self.run = run = make_run(
            self.job, self.inputs[self.job.model.source], self.context, lambda: self.heartbeat(run.step / run.steps)
        )
        wants_frozen = spec["frozen_splits"] and not self.job.model.from_scratch
        with self._off_the_clock():
            self._frozen = run.predict_frozen("test" in spec["frozen_splits"]) if wants_frozen else {}
        if checkpoint:
            state = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
            self._reported -= state.pop("unreported_s", 0)
            run.load_state_dict(state)
            del state
        run.warm_start()
        self._saved_step, self._began = run.step, (run.step, time.monotonic())
        self._rungs = run.rung_steps(spec["rungs"])
        self._report_steps = sorted(run.evaluation_steps | self._rungs.keys())

    def advance(self) -> dict[str, Any] | None:
        """Train to the next rung or evaluation, and give Tune's result. None asks for a checkpoint first."""
        run = self.run
        target = next(step for step in self._report_steps if step > run.step)
        # A CPU's steps can take seconds, and a stop waits for them.
        evaluations, stride = [], 1 if self.context.device.type == "cpu" else _STEPS_AT_ONCE
        while run.step < target:
            due = time.monotonic() - self._saved > 60 * self.job.recovery.checkpoint_minutes
            wanted = self.is_stopping() or (due and run.step % _STEPS_AT_ONCE == 0)
            if self.context.from_leader(wanted) and run.step > self._saved_step:
                return None
            evaluations = run.run_until(min(target, run.step - run.step % stride + stride))
        return self._result(evaluations[0] if evaluations else run.position())

    def checkpoint(self) -> tuple[int, bytes]:
        clock = {"unreported_s": time.monotonic() - self._reported} if self.is_stopping() else {}
        torch.save(self.run.state_dict() | clock if self.context.rank == 0 else {}, buffer := io.BytesIO())
        self._saved, self._saved_step = time.monotonic(), self.run.step
        return self.run.step, buffer.getvalue()

    def predictions(self) -> dict[str, np.ndarray]:
        return self._predictions

    def frozen(self) -> dict[str, np.ndarray]:
        predictions, self._frozen = self._frozen, {}
        return predictions

    def weights(self) -> dict[str, np.ndarray]:
        return self.run.best_weights()

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        """For work that the study asks of this trial. A trial's seconds must say what another like it would take."""
        began = time.monotonic()
        yield
        self._reported += time.monotonic() - began

    def _result(self, point: dict[str, Any]) -> dict[str, Any]:
        """docs/search.md lists the fields."""
        run, scores = self.run, point.pop("validation", None)
        result = point | {"training_iteration": self._report_steps.index(run.step) + 1, "evaluated": bool(scores)}
        if self._frozen:
            result["has_frozen"] = True
        if run.step in self._rungs:
            sample = run.score_sample()
            result |= sample | {"rung": self._rungs[run.step], "rung_score": sample[run.metric]}
        if run.done:
            with self._off_the_clock():
                self._predictions = run.best_predictions(self.spec["predict_test"])
            result |= {"done": True, "best": run.best()}
        before, self._reported = self._reported, time.monotonic()
        if not self.job.train.patience:  # with which it may end at any evaluation
            step, moment = self._began
            result["seconds_left"] = (self._reported - moment) * (run.steps - run.step) / (run.step - step)
        return result | (scores or {}) | {"time_this_iter_s": self._reported - before}


def serve(pool: Any, group: int, config: dict[str, Any], rank: int, size: int) -> None:
    """Answers the pool's calls until it has no more for this group."""
    torch.set_num_threads(config["cpus"])
    context = DistributedContext(_device(config), rank, size)
    if config["rendezvous"]:
        backend = "nccl" if context.device.type == "cuda" else "gloo"
        torch.distributed.init_process_group(backend, f"{config['rendezvous']}-{group}", world_size=size, rank=rank)
    for arch, source in config["head_sources"].items():
        plugins.carry(arch, source)
    last_beat, shares_gpu = 0.0, 0 < config["gpus"] < 1

    def heartbeat(share_done: float) -> None:
        nonlocal last_beat
        if (now := time.monotonic()) - last_beat > _HEARTBEAT_S:
            last_beat = now
            pool.heartbeat.remote(group, share_done)

    inputs = {name: ray.get(ref) for name, ref in config["inputs"].items()}
    worker = Worker(inputs, context, heartbeat, pool.wait_for_ending.remote(group).future().done)
    gc.freeze()
    gc.enable()
    reply: Any = None
    while call := context.from_leader(rank == 0 and ray.get(pool.next_call.remote(group, context.device.type, reply))):
        method, arguments = call
        if method is None:
            reply = None
            continue
        try:
            # In a list, the reference passes through the pool without its value being copied there.
            reply = [ray.put(getattr(worker, method)(*arguments))]
        except Diverged as error:
            reply = TrialFailed(f"Diverged: {error}")
        except Exception as error:
            frames = "".join(traceback.format_tb(error.__traceback__)[-6:])
            lost = isinstance(error, torch.distributed.DistError) or "gloo" in str(error).lower()
            cause = redact(f"{type(error).__name__}: {error}\n\n{frames}".strip())
            crowded = shares_gpu and is_out_of_memory(error)
            reply = (Crowded if crowded else WorkerLost if lost and size > 1 else TrialFailed)(cause)
            if size > 1 or config["gpus"]:  # the workers are out of step, or the GPU may be unusable
                ray.get(pool.end_group.remote(group, reply))
                return
        if shares_gpu and method == "start":
            torch.cuda.empty_cache()  # the last trial's, or the others on this GPU would go short


def _device(config: dict[str, Any]) -> torch.device:
    if not config["gpus"] or config["pretend_gpus"]:
        keep_freed_memory()
        return torch.device("cpu")
    from ray.train.torch import get_device

    try:
        torch.cuda.init()
        torch.cuda.set_device(device := get_device())
        torch.ones(1, device=device).sum().item()  # fails on a card that torch has no kernels for
    except (AssertionError, RuntimeError) as error:
        if "out of memory" in str(error):  # a neighbour's doing, which may pass
            raise
        cause = first_line(error) if torch.version.cuda or torch.version.hip else "this build has no CUDA"
        raise UserError(
            f"A trial booked a GPU on {socket.gethostname()}, but torch {torch.__version__} cannot use it: {cause}. "
            "Mend that node's driver or its torch, or train on CPUs with resources.gpus_per_worker=0"
        ) from None
    return device
