"""Process settings for training: glibc's allocator, the garbage collector and OpenMP's spin counts."""

import ctypes
import gc
import os
import platform
import sys

IS_GLIBC = platform.libc_ver()[0] == "glibc"
# Aligned allocations leave small fragments. While glibc caches those, freed tensors cannot coalesce and the heap grows.
TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1"
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX = -1, -2, -4


def get_worker_environment() -> dict[str, str]:
    """Return the variables that glibc reads only at process start. A user's own value takes precedence."""
    return {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", TUNABLES)}


def set_spin_counts() -> None:
    """Keep libgomp's spin count, but make the throttled one 0 (see `contention`). Call before importing torch."""
    if IS_GLIBC and not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        os.environ.update(OMP_WAIT_POLICY="PASSIVE", GOMP_SPINCOUNT="300000")


def reduce_gc_frequency() -> None:
    """Full collections traverse every object that torch imports, which takes 20% of a process's start-up time."""
    gc.set_threshold(2000, 20, 200)


def skip_final_collection() -> None:
    """Exit sooner, unless triton is loaded: its bindings would report the uncollected objects as leaked."""
    if "triton" not in sys.modules:
        gc.freeze()


def configure_allocator() -> None:
    """Bound the memory growth of a long-running process, and keep freed tensors in its heap."""
    # oneDNN caches about 0.7 MB for each matrix shape, and new shapes keep appearing for hours.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "512")
    if IS_GLIBC:  # by default it unmaps every large tensor, and the next update incurs the page faults again
        for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 2**30), (M_TOP_PAD, 2**26)):
            ctypes.CDLL(None).mallopt(option, value)
