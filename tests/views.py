"""Ways to lay a tensor out in memory. Each returns an equal tensor whose gaps hold NaN."""

import torch


def _padded(x, width):
    return x.new_full((*x.shape[:-1], width), torch.nan)


VIEWS = {
    "contiguous": lambda x: x.clone(),
    "heads-outermost": lambda x: x.transpose(0, -2).contiguous().transpose(0, -2),
    "sliced": lambda x: _padded(x, x.shape[-1] + 16)[..., 8:-8].copy_(x),
    "misaligned-start": lambda x: _padded(x, x.shape[-1] + 8)[..., 1:-7].copy_(x),
    "misaligned-rows": lambda x: _padded(x, x.shape[-1] + 1)[..., :-1].copy_(x),
    "strided-rows": lambda x: _padded(x, 2 * x.shape[-1])[..., ::2].copy_(x),
}


def gaps_are_untouched(view):
    """Whether all the memory around a view from VIEWS, which holds no NaN itself, is still NaN."""
    memory = view.new_empty(0).set_(view.untyped_storage())
    return int((~memory.isnan()).sum()) == view.numel()
