"""The type in which a model's products are computed. Its weights are always float32."""

from contextlib import AbstractContextManager

import torch

from msdf.environment import gpu_preview

_TYPES = {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_type(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return _TYPES[precision]
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (7, 0):  # no tensor cores
        return torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16 if gpu_preview() else torch.float32


def computing_in(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[object]:
    is_half = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_half else None, enabled=is_half)


def is_bf16_on_gpu(device: torch.device) -> bool:
    """Under the autocast in force."""
    in_bf16 = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.bfloat16
    return in_bf16 and device.type == "cuda"
