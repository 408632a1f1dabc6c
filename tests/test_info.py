"""`python -m atomattn info`."""

import subprocess
import sys

import pytest
import torch

from atomattn import _C
from atomattn.__main__ import info
from atomattn.backends import devices


def test_command_lists_versions_and_devices():
    output = subprocess.check_output([sys.executable, "-m", "atomattn", "info"], text=True)
    lines = dict(line.split(": ", 1) for line in output.splitlines())
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    assert list(lines) == ["atomattn", "python", "torch", "architectures", "cpu", *gpus]
    assert lines["torch"].startswith(torch.__version__)
    assert lines["cpu"] == "torch backend"


@pytest.mark.parametrize(
    ("capability", "archs", "schedules", "expected"),
    [
        ((9, 0), [80, 90], "", "(sm90), cute backend, sm90 kernels"),
        ((9, 0), [80, 90], "sm80", "(sm90), cute backend, sm80 kernels"),
        ((9, 0), [80, 90], "sm86", "(sm90), cute backend, sm86 kernels"),
        ((8, 0), [80], "", "(sm80), cute backend, sm80 kernels"),
        ((8, 9), [80], "", "(sm89), cute backend, sm86 kernels"),
        ((10, 0), [80], "", "(sm100), cute backend, sm80 kernels"),
        ((12, 0), [80], "", "(sm120), cute backend, sm86 kernels"),
        ((8, 6), [80], "sm80", "refused: ATOMATTN_SCHEDULES=sm80 needs 163 KB"),
        ((8, 6), [90], "", "refused: this build of atomattn has no kernels for sm80"),
        ((7, 5), [80], "", "refused: this GPU is sm75"),
        ((9, 0), [90], "fast", "refused: ATOMATTN_SCHEDULES must be"),
    ],
)
def test_each_gpu_has_a_backend_or_a_reason(monkeypatch, capability, archs, schedules, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some GPU")
    monkeypatch.setattr(_C, "archs", archs)
    # Without its cache, which must neither answer for the imaginary GPU nor remember it.
    monkeypatch.setattr(devices, "_require_kernels", devices._require_kernels.__wrapped__)
    monkeypatch.setenv("ATOMATTN_SCHEDULES", schedules)
    assert expected in info()["cuda:0"]
