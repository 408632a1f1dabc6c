"""examples/train.py learns the same way with atomattn as with torch's SDPA."""

import runpy
from pathlib import Path

import torch

EXAMPLE = Path(__file__).parents[1] / "examples" / "train.py"


def test_loss_follows_that_of_sdpa(device):
    example = runpy.run_path(str(EXAMPLE))
    sizes = {"steps": 60, "batch": 8, "length": 160 if device.type == "cuda" else 24}
    ours, theirs = (
        torch.tensor([*example["train"](example[attend], device, **sizes)])
        for attend in ("attend_with_atomattn", "attend_with_sdpa")
    )
    assert ours[-5:].mean() < ours[0] / 2
    # The GPU trains in bfloat16, and the CPU in float32.
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.02 if device.type == "cuda" else 1e-3)
