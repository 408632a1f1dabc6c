"""The cache that keeps a launch for each combination of layouts."""

import pytest
import torch

from atomattn import layouts


def numbering():
    """A cached function that gives each new combination the next number."""
    numbers = iter(range(100))
    return layouts.by_layout(lambda *_: next(numbers))


def test_every_difference_in_layout_is_told_apart(device):
    x = torch.empty(4, 4, 1, device=device)
    others = [x[:3], x[:0], x.transpose(0, 1), x.as_strided(x.shape, (4, 1, 7)), x[0], x[0, 0, 0], None]
    others += [x.to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.int16)]
    if x.is_cuda:
        others.append(x.cpu())
    calls = [(0, x), (1, x), (0, x, None), (0, None, x), *((0, other) for other in others)]
    find = numbering()
    for _ in range(2):
        assert [find(*call) for call in calls] == list(range(len(calls)))


def test_addresses_and_autograd_are_not_part_of_a_layout(device):
    x, find = torch.empty(8, 4, device=device), numbering()
    assert find(0, x[:4]) == find(0, x[4:]) == find(0, torch.nn.Parameter(x[:4].clone())) == 0


@pytest.mark.parametrize("odd", ["text", [1], 3, torch.empty(2, device="meta"), torch.eye(2).to_sparse()])
def test_what_is_no_plain_tensor_always_reaches_the_checks(odd):
    find = numbering()
    assert [find(0, odd), find(0, odd)] == [0, 1]


def test_remembered_layouts_are_bounded(monkeypatch):
    monkeypatch.setattr(layouts, "_MAX_LAYOUTS", 3)
    find = numbering()
    assert [find(0, torch.empty(size)) for size in (1, 2, 3, 1, 4, 1)] == [0, 1, 2, 0, 3, 4]
