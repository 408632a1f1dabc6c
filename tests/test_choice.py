"""`select_backend`, on imagined GPUs."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import atomattn
from atomattn import _C
from atomattn.backends import devices

pytest.importorskip("triton")


@pytest.fixture
def select(monkeypatch):
    monkeypatch.setattr(_C, "archs", [80, 90])
    monkeypatch.setattr(devices, "_require_kernels", devices._require_kernels.__wrapped__)

    def select(dtype=torch.bfloat16, size=128, device="cuda:0", capability=(9, 0), **options):
        with FakeTensorMode():
            x = torch.empty(1, 2, 3, size, dtype=dtype, device=device)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        return atomattn.select_backend(x, x, x, **options)

    return select


@pytest.mark.parametrize(
    ("inputs", "backend", "other", "why_not"),
    [
        ({}, "cute", "triton", "cute is better for speed"),
        ({"capability": (8, 6)}, "cute", "torch", "must be named"),
        ({"dtype": torch.float32}, "triton", "cute", "dtype"),
        ({"size": 512}, "triton", "cute", "at most 256"),
        ({"size": 100}, "triton", "cute", "multiple of 8"),
        ({"optimize": "memory"}, "triton", "cute", "better for memory"),
        ({"optimize": "precision"}, "torch", "cute", "better for precision"),
        ({"device": "cpu"}, "torch", "cute", "CUDA"),
        ({"backend": "torch", "size": 600}, "torch", "cute", "at most 256"),
        ({"backend": "triton:rows=32"}, "triton:rows=32", "cute", "asked for"),
    ],
    ids=str,
)
def test_choice_and_reasons(select, inputs, backend, other, why_not):
    selection = select(**inputs)
    assert selection.backend == backend and selection.reason
    assert len(selection.passed_over) == 2 and why_not in selection.passed_over[other]


@pytest.mark.parametrize(
    ("inputs", "error", "words"),
    [
        ({"backend": "cute", "dtype": torch.float32}, TypeError, "dtype"),
        ({"backend": "cute", "size": 512}, ValueError, "at most 256"),
        ({"dtype": torch.float64}, TypeError, "must be named"),
        ({"capability": (7, 5)}, RuntimeError, "older than sm80"),
        ({"capability": (7, 5), "backend": "triton"}, RuntimeError, "older than sm80"),
        ({"optimize": "looks"}, ValueError, "optimize"),
        ({"backend": "triton:rows=48"}, ValueError, "rows must be one of"),
        ({"backend": "triton:tiles=64"}, ValueError, "names from"),
    ],
    ids=str,
)
def test_refusals(select, inputs, error, words):
    with pytest.raises(error, match=words):
        select(**inputs)


def test_missing_kernels_are_not_made_up_for_in_silence(select, monkeypatch):
    monkeypatch.setattr(_C, "archs", [])
    with pytest.raises(RuntimeError, match="Rebuild"):
        select()
    assert select(backend="triton").backend == "triton"
