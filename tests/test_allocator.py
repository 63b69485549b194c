"""Process settings never override the user's."""

import os

import pytest

from duelcap import allocator


def test_worker_environment_keeps_user_tunables(monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    assert "tcache_count=0" in allocator.get_worker_environment()["GLIBC_TUNABLES"]
    monkeypatch.setenv("GLIBC_TUNABLES", "")
    assert allocator.get_worker_environment() == {"GLIBC_TUNABLES": ""}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "300000"}),
        ({"OMP_WAIT_POLICY": "ACTIVE"}, {"OMP_WAIT_POLICY": "ACTIVE"}),
        ({"GOMP_SPINCOUNT": "5"}, {"GOMP_SPINCOUNT": "5"}),
    ],
)
def test_spin_counts_default_only_when_unset(monkeypatch, environment, expected):
    monkeypatch.setattr(allocator, "IS_GLIBC", True)
    monkeypatch.setattr(os, "environ", dict(environment))
    allocator.set_spin_counts()
    assert os.environ == expected
