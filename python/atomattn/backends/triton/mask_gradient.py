"""Launches the Triton kernel that finds a float mask's gradient, whichever backend found the deltas."""

import math

import torch
from torch import Tensor
from triton import cdiv

from atomattn.backends import Scoring
from atomattn.backends.triton import arguments
from atomattn.backends.triton.blocks import Blocks
from atomattn.backends.triton.kernels import backward
from atomattn.backends.triton.kernels.mask_gradient import atomattn_mask_gradient
from atomattn.backends.triton.launcher import Launcher
from atomattn.params import Band

_BLOCKS = Blocks(64, 32, 64, 64, 4, 1)


def mask_gradient(
    band: Band, tensors: tuple[Tensor, ...], lse: Tensor, deltas: Tensor, scoring: Scoring, shape: torch.Size
) -> Tensor:
    (batch, heads, tokens, _), (_, heads_kv, keys, _) = tensors[1].shape, tensors[2].shape
    result, sums = lse.new_zeros(shape), tuple(size == 1 for size in (1, 1, 1, 1, *shape)[-4:])
    tiles = batch, heads, cdiv(tokens, _BLOCKS.own), cdiv(keys, _BLOCKS.other)
    if not math.prod(tiles):
        return result
    steps = math.prod(count for count, is_summed in zip(tiles, sums, strict=True) if is_summed)
    offset = keys - tokens if band.offset is None else band.offset
    fixed = batch, heads_kv, heads // heads_kv, tokens, keys, offset, *arguments.band(band), steps, sums
    launch = Launcher(atomattn_mask_gradient, (math.prod(tiles) // steps, 1, 1), *fixed, blocks=_BLOCKS)
    grad_out, q, k, v, out = (arguments.viewer(x)(x) for x in tensors)
    views = backward.Tensors(grad_out, q, k, v, out, None, None, None, lse.contiguous(), None, deltas.contiguous())
    with torch.cuda.device(lse.get_device()):
        launch(views, arguments.kernel_scoring(scoring, keys), result)
    return result
