"""Fixtures and options. `-k cuda` selects the tests that need a GPU, and `-k "not cuda"` the others."""

import os
import sys

import pytest
import torch

from atomattn.backends import torch_dense, torch_tiles
from atomattn.params import backward, forward

pytest.register_assert_rewrite("accuracy", "batches", "problems", "variants")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
if "cuda" not in DEVICES:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.


def pytest_addoption(parser):
    parser.addoption(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="name or local folder of the pretrained model that test_model.py runs",
    )
    parser.addoption("--soak-steps", type=int, default=2000, help="serving steps that test_soak.py replays in a graph")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU, and is skipped without one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and "cuda" not in DEVICES:
        pytest.skip("needs a GPU")


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def early_thresholds(monkeypatch):
    """Lets problems that the float64 oracle can afford reach tall tiles, splits and the fused backward pass."""
    monkeypatch.setattr(forward, "_MANY_ROWS_PER_SM", 0)
    monkeypatch.setattr(forward, "_WIDE_SPLIT_US", 0)
    monkeypatch.setitem(backward._FUSED_MIN_KEYS, (90, 64), 800)
    monkeypatch.setitem(backward._FUSED_MIN_KEYS, (90, 128), 530)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def own_imports(monkeypatch):
    """Undoes what `install()` does to the process."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]


@pytest.fixture
def small_tiles(monkeypatch):
    """Lets small problems span several of the torch backend's tiles."""
    monkeypatch.setattr(torch_dense, "TILE_ROWS", 24)
    monkeypatch.setattr(torch_tiles, "TILE_KEYS", 20)
