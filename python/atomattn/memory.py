"""How much memory a dense call takes, found without running it."""

from typing import NamedTuple

import torch
from torch import Tensor

from atomattn import checks, layouts
from atomattn.backends.torch_dense import TILE_ROWS
from atomattn.backends.torch_tiles import TILE_KEYS
from atomattn.backends.triton.blocks import Overrides, parse_overrides
from atomattn.config import Config
from atomattn.params import Band, backward_params, dense_params
from atomattn.training_checks import Extras, check_inputs


class MemoryEstimate(NamedTuple):
    """Peak bytes beyond q, k, v and grad_out."""

    ours: int
    plain: int  # of softmax(q @ k.mT * scale) @ v in the same dtype
    backend: str


def estimate_memory(
    batch: int,
    heads: int,
    length: int,
    head_dim: int,
    *,
    heads_kv: int | None = None,
    kv_length: int | None = None,
    head_dim_v: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str = "cuda",
    config: Config = Config(),  # noqa: B008 (it is frozen)
) -> MemoryEstimate:
    """For `attention` on these sizes, and for its backward too if the config is differentiable."""

    def stand_in(*shape: int) -> Tensor:
        sizes = [checks.whole("each size", size, 1) for size in shape]
        return torch.empty(sizes[-1], dtype=dtype, device=device).expand(sizes)

    keys = batch, heads if heads_kv is None else heads_kv, length if kv_length is None else kv_length
    q, k = stand_in(batch, heads, length, head_dim), stand_in(*keys, head_dim)
    v = stand_in(*keys, head_dim if head_dim_v is None else head_dim_v)
    out, options = stand_in(batch, heads, length, v.shape[-1]), config.checked()
    backend, _ = check_inputs(options, q, k, v, Extras())

    lse, gradients = batch * heads * length * layouts.lse_dtype(q).itemsize, q.nbytes + k.nbytes + v.nbytes
    if backend == "cute":
        deterministic = config.deterministic or torch.are_deterministic_algorithms_enabled()
        forward, backward = _cute_scratch(options.band, deterministic, q, k, v, out)
    elif backend == "torch":
        forward, backward = _torch_scratch(q, k, gradients)
    else:
        forward, backward = _triton_scratch(parse_overrides(backend), q, k, v, out)

    scores = batch * heads * length * k.shape[2] * dtype.itemsize
    if not config.differentiable:
        return MemoryEstimate(out.nbytes + forward, max(2 * scores, scores + out.nbytes), backend)
    # Softmax's backward holds the weights, their gradient, the product of the two, and its result.
    plain = out.nbytes + max(4 * scores + v.nbytes, scores + gradients)
    return MemoryEstimate(out.nbytes + lse + max(forward, gradients + backward), plain, backend)


def _cute_scratch(band: Band, deterministic: bool, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> tuple[int, int]:
    params, size, *_ = backward_params(out, q, k, v, out, band, deterministic=deterministic)
    splits = params.over_queries.num_splits, params.over_keys.num_splits, params.over_keys.num_splits
    parts = sum(x.nbytes * count for x, count in zip((q, k, v), splits, strict=True) if count > 1)
    return dense_params(q, k, v, out, band)[1], size + parts


def _triton_scratch(overrides: Overrides, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> tuple[int, int]:
    from atomattn.backends.triton import backward, forward

    return forward.scratch_bytes(overrides, q, k, v), backward.scratch_bytes(overrides, q, k, v, out)


def _torch_scratch(q: Tensor, k: Tensor, gradients: int) -> tuple[int, int]:
    """Roughly: a few tiles of scores, and the gradients' sums."""
    wide = layouts.lse_dtype(q).itemsize
    tile = q.shape[0] * q.shape[1] * min(q.shape[2], TILE_ROWS) * min(k.shape[2], TILE_KEYS) * wide
    return 4 * tile, 4 * tile + gradients * wide // q.itemsize
