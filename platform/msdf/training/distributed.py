"""The workers that share one trial. A single worker communicates nothing."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from msdf.config.schema import Job


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    size: int = 1

    def share(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.rank :: self.size]

    def from_leader(self, value: Any) -> Any:
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, src=0)
        return box[0]

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def rejoin(self, part: np.ndarray) -> np.ndarray:
        """The inverse of `share`, over every worker's results."""
        parts = self.gather(part)
        whole = np.empty((sum(map(len, parts)), *part.shape[1:]), part.dtype)
        for rank, rows in enumerate(parts):
            whole[rank :: self.size] = rows
        return whole

    def add_up(self, parameters: list[Tensor], loss: Tensor) -> Tensor:
        """Sum the gradients and the loss. A worker with no rows adds zeros; what no worker used keeps no gradient."""
        if self.size == 1:
            return loss
        used = loss.new_tensor([parameter.grad is not None for parameter in parameters])
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        flat = torch.cat([*(grad.flatten() for grad in grads), used, loss[None]])
        distributed.all_reduce(flat)
        *sums, used, total = flat.split([*(grad.numel() for grad in grads), len(used), 1])
        for parameter, grad, users in zip(parameters, sums, used.tolist(), strict=True):
            parameter.grad = grad.view_as(parameter) if users else None
        return total[0]


def device_for(job: Job) -> torch.device:
    """For work that the calling process does itself."""
    return torch.device("cpu") if job.resources.gpus_per_worker == 0 else best_device()


def keeping_random_state(device: torch.device) -> AbstractContextManager[None]:
    """For training in the caller's process, whose random numbers then go on as they were."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
