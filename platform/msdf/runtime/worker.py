"""The function that a slot's Ray Train workers run: trial after trial, until none is left."""

import gc
import pickle
import socket
import time
import traceback
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
import ray.train

from msdf.errors import UserError, first_line
from msdf.runtime.mailbox import WAIT, Message, Parts

if TYPE_CHECKING:
    import torch

_HEARTBEAT_S = 0.5


@dataclass
class _Reporter:
    mailbox: Any
    slot: int
    last_beat: float = 0.0

    def tell(self, message: Message, parcel: Any = None) -> bool:
        # In a list, the reference travels unresolved: the driver fetches the parcel only if it wants it.
        boxed = None if parcel is None else [ray.put(parcel)]
        return ray.get(self.mailbox.tell.remote(self.slot, message, boxed))

    def heartbeat(self, share_done: float) -> None:
        if (now := time.monotonic()) - self.last_beat > _HEARTBEAT_S:
            self.last_beat = now
            self.mailbox.heartbeat.remote(self.slot, share_done)


def _cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}\n\n{''.join(traceback.format_tb(error.__traceback__)[-6:])}".strip()


def _booked_gpu() -> "torch.device":
    import torch
    from ray.train.torch import get_device

    try:
        torch.cuda.init()
        torch.ones(1, device=(device := get_device())).sum().item()  # fails on a card that torch has no kernels for
    except (AssertionError, RuntimeError) as error:
        if "out of memory" in str(error):  # a neighbour's doing, which may pass
            raise
        cause = first_line(error) if torch.version.cuda or torch.version.hip else "this build has no CUDA"
        raise UserError(
            f"A trial booked a GPU on {socket.gethostname()}, but torch {torch.__version__} cannot use it: {cause}. "
            "Mend that node's driver or its torch, or train on CPUs with resources.gpus_per_worker=0"
        ) from None
    return device


def serve(config: dict[str, Any]) -> None:
    # Imported here, as Ray Train's controller loads this module too and needs none of it.
    gc.disable()  # the imports make a million objects, and no garbage
    import torch

    from msdf.config import plugins
    from msdf.training.allocator import keep_freed_memory
    from msdf.training.distributed import DistributedContext
    from msdf.training.trial import Diverged, TrialRun

    mailbox, slot, context = config["mailbox"], config["slot"], ray.train.get_context()
    torch.set_num_threads(config["cpus"])
    device = _booked_gpu() if config["gpus"] and not config["pretend_gpus"] else torch.device("cpu")
    team = DistributedContext(device, context.get_world_rank(), context.get_world_size())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        keep_freed_memory()
    if config["rendezvous"]:
        backend = "nccl" if device.type == "cuda" else "gloo"
        torch.distributed.init_process_group(backend, config["rendezvous"], world_size=team.size, rank=team.rank)
    for arch, source in config["head_sources"].items():
        plugins.carry(arch, source)
    inputs = {name: ray.get(reference) for name, reference in config["inputs"].items()}
    reporter = _Reporter(mailbox, slot)
    workers = team.gather(ray.cloudpickle.dumps(ray.get_runtime_context().current_actor))
    if team.rank == 0:
        parts = Parts(workers, ray.util.get_current_placement_group())
        ray.get(mailbox.announce.remote(slot, parts, device.type))
    gc.freeze()
    gc.enable()

    while (mail := team.from_leader(ray.get(mailbox.next_order.remote(slot)) if team.rank == 0 else None)) is not None:
        if mail == WAIT:
            continue
        order = pickle.loads(mail)
        try:
            TrialRun(order, inputs[order.job.model.source], team, reporter).run()
        except Diverged as error:
            if team.rank == 0:
                reporter.tell({"kind": "failed", "error": f"Diverged: {error}"})
        except Exception as error:
            # A team is out of step after one member's error, and a GPU may be unusable: such a slot is replaced.
            if team.size == 1 and device.type == "cpu":
                reporter.tell({"kind": "failed", "error": _cause(error)})
                continue
            kind = (
                "lost" if isinstance(error, torch.distributed.DistError) or "gloo" in str(error).lower() else "failed"
            )
            ray.get(mailbox.drop.remote(slot, {"kind": kind, "error": _cause(error)}))
            raise
        finally:
            gc.collect()  # a trial's tensors sit in reference cycles
            if config["gpus"] < 1:
                torch.cuda.empty_cache()  # or the others on this GPU would go short
