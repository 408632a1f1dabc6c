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
from atomattn.backends.triton.passes import Shape
from atomattn.params import Band

_BLOCKS = Blocks(64, 32, 64, 64, 4, 1)


def mask_gradient(
    band: Band, tensors: tuple[Tensor, ...], lse: Tensor, deltas: Tensor, scoring: Scoring, size: torch.Size
) -> Tensor:
    grad_out, q, k, v, out = (arguments.viewer(x)(x) for x in tensors)
    shape, result = Shape.of(q.data, k.data, None), lse.new_zeros(size)
    tiles = *q.data.shape[:2], cdiv(shape.tokens, _BLOCKS.own), cdiv(shape.keys, _BLOCKS.other)
    if not math.prod(tiles):
        return result
    sums = tuple(extent == 1 for extent in (1, 1, 1, 1, *size)[-4:])
    steps = math.prod(count for count, is_summed in zip(tiles, sums, strict=True) if is_summed)
    grid, fixed = (math.prod(tiles) // steps, 1, 1), (shape.batch, *shape.with_band(band), steps, sums)
    launch = Launcher(atomattn_mask_gradient, grid, *fixed, blocks=_BLOCKS)
    views = backward.Tensors(grad_out, q, k, v, grad_out, out, None, None, None, lse, None, deltas.contiguous())
    with torch.cuda.device(lse.get_device()):
        launch(views, arguments.kernel_scoring(scoring, shape.keys), result)
    return result
