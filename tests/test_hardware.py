import pytest
import torch

from duelcap.hardware import describe_device, select_working_dtype


@pytest.mark.parametrize(("is_native", "max_isa", "expected"), [
    (True, "DEFAULT", torch.bfloat16),
    (False, "DEFAULT", torch.float32),
    (True, "avx512_core", torch.float32),
])  # fmt: skip
def test_auto_precision_selects_bfloat16_only_if_native(monkeypatch, is_native, max_isa, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True, raising=False)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", max_isa)
    assert select_working_dtype("auto", torch.device("cpu")) == expected


@pytest.mark.parametrize(
    ("has_kernels", "expected"), [(True, "cpu, bfloat16"), (False, "cpu, float32 (precision=bf16")]
)
def test_device_description_reports_missing_bfloat16_kernels(monkeypatch, has_kernels, expected):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: has_kernels, raising=False)
    assert describe_device(torch.device("cpu"), "bf16").startswith(expected)


def test_bf16_model_generates_on_cpu(make_components, scenes_corpus):
    assert make_components(scenes_corpus, "scst", "precision=bf16").generate_rollout([0, 1]).tokens.shape[0] == 2
