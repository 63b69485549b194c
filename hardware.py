"""Device and dtype selection."""

import os
import warnings
from pathlib import Path

import torch


def get_default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def select_working_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it and `precision` allows it, else float32.

    `auto` requires native instructions, because emulation is slower than float32. `bf16` also accepts emulation.
    """
    if precision == "fp32":
        return torch.float32
    if device.type == "cuda":
        is_supported = torch.cuda.is_bf16_supported(including_emulation=precision == "bf16")
    elif precision == "bf16":
        # On x86 the matrix products use oneDNN, which has no bfloat16 kernels for plain AVX2.
        uses_onednn = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        is_supported = not uses_onednn or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    else:
        is_capped = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in ("AVX512_CORE", "AVX512_CORE_VNNI")
        is_native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        is_supported = is_native and not is_capped
    return torch.bfloat16 if is_supported else torch.float32


def describe_device(device: torch.device, precision: str) -> str:
    """Return the device and its working dtype, with a notice if `precision` cannot be honoured."""
    dtype = select_working_dtype(precision, device)
    model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    description = f"{device}{model}, {str(dtype).removeprefix('torch.')}"
    if precision == "bf16" and dtype != torch.bfloat16:
        description += " (precision=bf16 is ignored: this device has no bfloat16 kernels)"
    return description


def has_visible_gpu() -> bool:
    """Return whether this machine has an NVIDIA GPU that CUDA_VISIBLE_DEVICES does not hide, usable or not."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(Path("/dev").glob("nvidia[0-9]*"))


def try_cuda_device(index: int) -> str | None:
    """Make `cuda:index` this thread's device and run a kernel on it. Return the cause if that fails, else None."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a CPU build. Install a CUDA build."
    try:
        with warnings.catch_warnings(action="ignore"):  # the warnings duplicate the exception
            torch.cuda.set_device(index)
            torch.ones(1, device="cuda").add_(1).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0]
        if "out of memory" in cause:
            raise  # the device is usable, and a retry may succeed
        return f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, reports: {cause}"
    return None
