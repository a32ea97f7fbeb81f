"""Triton kernels for a GPU in bf16. Only torch's CUDA builds bring Triton, so ask `runs_on` before importing one."""

import logging
from functools import cache

import torch

from msdf.environment import gpu_preview
from msdf.errors import first_line

log = logging.getLogger(__name__)


@cache
def runs_on(device: torch.device) -> bool:
    if not gpu_preview():
        return False
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # builds a C module, as each kernel will
    except Exception as error:
        log.warning("Triton needs a C compiler and Python's headers. Using slower kernels: %s", first_line(error))
        return False
    return True
