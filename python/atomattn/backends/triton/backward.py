"""Launches the Triton kernels of a dense or packed backward."""

import math
from typing import Any

import torch
from torch import Tensor

from atomattn import layouts
from atomattn.backends import Differentiate, Offsets, Scoring
from atomattn.backends.triton import arguments
from atomattn.backends.triton.blocks import Blocks, Overrides, choose_blocks
from atomattn.backends.triton.kernels.backward import Tensors, over_keys, over_queries
from atomattn.backends.triton.kernels.tiles import View
from atomattn.backends.triton.passes import Pass, Shape, count_parts
from atomattn.backends.triton.splitting import Splitter, pieces_bytes
from atomattn.params import Band


def _count_row_parts(q: Tensor, shape: Shape, blocks: Blocks) -> int:
    return count_parts(q, shape, blocks, shape.keys, shape.tokens * shape.group, q.shape[-1])


def scratch_bytes(overrides: Overrides, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> int:
    parts = _count_row_parts(q, Shape.of(q, k, None), choose_blocks(q, v, overrides).grad_k)
    deltas, partial = 4 * math.prod(q.shape[:-1]), 4 * (parts * (k.numel() + v.numel()) + max(k.numel(), v.numel()))
    return deltas + (parts > 1) * partial + (q.dtype == torch.float32) * sum(map(pieces_bytes, (out, q, k, v)))


def prepare_backward(
    overrides: Overrides, band: Band, deterministic: bool, sequences: int | None, *rest: Any
) -> Differentiate:
    """The last arguments are grad_out, q, k, v and out, and none is empty."""
    grad_out, q, k, v, _ = tensors = rest[-5:]
    shape, blocks, device = Shape.of(q, k, sequences), choose_blocks(q, v, overrides), q.get_device()
    split = Splitter(shape, (grad_out, q), (k, v)) if q.dtype == torch.float32 else None
    parts, width_k, width_v = _count_row_parts(q, shape, blocks.grad_k), k.shape[-1], v.shape[-1]
    # Each pass, with whether it makes dq, dk and dv.
    passes = [(Pass(over_queries, blocks.grad_q, band, shape, width_k), (True, False, False))]
    if blocks.grad_v is None:
        passes += [(Pass(over_keys, blocks.grad_k, band, shape, max(width_k, width_v), parts), (False, True, True))]
    else:
        passes += [(Pass(over_keys, blocks.grad_k, band, shape, width_k, parts), (False, True, False))]
        passes += [(Pass(over_keys, blocks.grad_v, band, shape, width_v, parts), (False, False, True))]
    results = [layouts.following(x) for x in (q, k, v)]
    allocators = [layouts.allocator(x, q.device) for x in results]
    viewers = [arguments.viewer(x) for x in (*tensors, *results)]

    def differentiate(
        tensors: tuple[Tensor, ...], lse: Tensor, grad_lse: Tensor | None, offsets: Offsets, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        dq, dk, dv = [allocate() if offsets is None else allocate().zero_() for allocate in allocators]
        views = [viewer(x) for viewer, x in zip(viewers, (*tensors, dq, dk, dv), strict=True)]
        inputs, out, gradients = views[:4], views[4], views[5:]
        if parts > 1:
            gradients[1:] = (_new_parts(x, shape, parts) for x in (dk, dv))
        deltas, kernel_scoring = torch.empty_like(lse), arguments.kernel_scoring(scoring, shape.keys)
        with torch.cuda.device(device):
            read = *(split(*inputs) if split else inputs), inputs[0], out
            for run, makes in passes:
                made = [view if is_made else None for view, is_made in zip(gradients, makes, strict=True)]
                run(Tensors._make((*read, *made, lse, grad_lse, deltas, None)), kernel_scoring, offsets)
        if parts > 1:
            for gradient, partial in zip((dk, dv), gradients[1:], strict=True):
                (gradient if offsets is None else gradient.transpose(0, 1)[None]).copy_(partial.data.sum(1))
        return dq, dk, dv, deltas

    return differentiate


def _new_parts(gradient: Tensor, shape: Shape, parts: int) -> View:
    """[batch, part, head, key, column], whose first two dimensions are the view's batch."""
    allocate = gradient.new_empty if shape.sequences is None else gradient.new_zeros
    partial = allocate((shape.batch, parts, shape.heads_kv, shape.keys, gradient.shape[-1]), dtype=torch.float32)
    return arguments.view(partial, partial.stride(1), partial.stride(3), partial.stride(2))
