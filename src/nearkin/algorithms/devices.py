"""Where a search runs. PyTorch is imported only once a GPU is asked for."""

import importlib.util
import os
import re
import shutil
import sys
from typing import Any

_MIN_CAPABILITY = 8, 0  # Triton supports no older card, and would not use its tensor cores.
_MAX_PINNED_BYTES = 1 << 27  # A copy to pinned memory is faster, but PyTorch never frees it.


def why_unusable(device: str) -> str | None:
    """Say what keeps a CUDA device from being used, if anything does."""
    if not all(map(importlib.util.find_spec, ["torch", "triton"])):
        if sys.platform != "linux":
            return "needs Triton, which supports Linux only"
        return "needs PyTorch and Triton: in a clone, run pip install '.[gpu]'"
    if is_interpreted():
        return None
    import torch

    if int(device.partition(":")[2] or 0) >= torch.cuda.device_count():
        return f"needs a GPU, and PyTorch sees {torch.cuda.device_count()}"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < _MIN_CAPABILITY:
        return (
            f"needs compute capability 8.0 or more, as an A100 or an RTX 3060 has, and this "
            f"{torch.cuda.get_device_name(device)} has {major}.{minor}: pick another card"
        )
    if "CC" not in os.environ and not any(map(shutil.which, ["gcc", "clang"])):
        return "needs a C compiler, which Triton calls: install gcc or clang, or set CC"
    return None


def resolved_device(device: str) -> str:
    """Give "cuda" the number of PyTorch's current card, which differs from thread to thread."""
    if device == "cpu" or is_interpreted():
        return "cpu"
    import torch

    return device if ":" in device else f"cuda:{torch.cuda.current_device()}"


def is_interpreted() -> bool:
    """Tell whether Triton runs kernels on CPU tensors, as it does for testing."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def check_device(device: Any, is_supported: bool) -> None:
    """Refuse an unknown or absent device, or a search that the GPU does not do."""
    if not isinstance(device, str) or not re.fullmatch(r"cpu|cuda(:[0-9]+)?", device):
        raise ValueError(f"device must be 'cpu', 'cuda' or such as 'cuda:1'; got {device!r}.")
    if device == "cpu":
        return
    if not is_supported:
        raise ValueError(
            f"device={device!r} searches dense rows exactly, under Euclidean or cosine distance, "
            "with algorithm='auto'; use device='cpu' for anything else."
        )
    if reason := why_unusable(device):
        raise RuntimeError(f"device={device!r} {reason}; or use device='cpu'.")


def on_host(data: Any) -> Any:
    """Bring a PyTorch tensor to NumPy, and leave anything else alone."""
    if not hasattr(data, "is_cuda"):
        return data
    data = data.detach()
    if data.is_cuda and data.nbytes <= _MAX_PINNED_BYTES:
        data = data.new_empty(data.shape, device="cpu", pin_memory=True).copy_(data)
    data = data.cpu()
    return (data.float() if data.is_floating_point() and data.element_size() < 4 else data).numpy()
