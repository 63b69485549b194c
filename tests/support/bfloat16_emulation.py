"""Make `precision=bf16` select bfloat16 on a CPU for which it would fall back to float32."""

from contextlib import contextmanager
from unittest import mock

import torch

from duelcap.hardware import select_working_dtype
from duelcap.models import model_set
from duelcap.ops import linear


@contextmanager
def emulate_bfloat16():
    """Only oneDNN needs bfloat16 instructions, so without them matrix products use torch's generic kernels."""
    is_supported = select_working_dtype("bf16", torch.device("cpu")) == torch.bfloat16

    def select_dtype(precision, device):
        return torch.bfloat16 if precision == "bf16" else select_working_dtype(precision, device)

    with (
        mock.patch.object(model_set, "select_working_dtype", select_dtype),
        mock.patch.object(linear, "_HAS_ONEDNN", linear._HAS_ONEDNN and is_supported),
    ):
        yield
