"""Dense and packed attention with torch operations, forward and backward. All heads take each tile together."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from atomattn import _C, layouts
from atomattn.backends import Attend, Differentiate, Gradients, Offsets
from atomattn.backends.torch_tiles import RowBand, Softmax, widen
from atomattn.params import Band, walk

_TILE_ROWS = 256


def prepare_attention(band: Band, *_: object) -> Attend:
    def attend(
        q: Tensor, k: Tensor, v: Tensor, offsets: Offsets, out: Tensor, lse: Tensor | None, scale: float
    ) -> None:
        lse = layouts.empty_lse(q) if lse is None else lse
        with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
            q, k, v, out, lse = _grouped(k.shape[1], q, k, v, out.zero_(), layouts.lse_as_column(lse.fill_(-torch.inf)))
            for rows, keys, row_band in _row_tiles(band, q, k, offsets):
                queries = widen(q[..., rows, :])
                softmax = Softmax(queries, v.shape[-1])
                softmax.attend(queries, k[..., keys, :], v[..., keys, :], row_band, scale)
                out[..., rows, :], lse[..., rows, 0] = softmax.result()

    return attend


def prepare_backward(band: Band, *_: object) -> Differentiate:
    def differentiate(
        tensors: tuple[Tensor, ...], lse: Tensor, grad_lse: Tensor | None, offsets: Offsets, scale: float
    ) -> Gradients:
        inputs = tensors[1:4]
        grad_lse = torch.zeros_like(lse) if grad_lse is None else grad_lse
        with torch.no_grad(), torch.autocast(lse.device.type, enabled=False):
            sums = [widen(layouts.empty_following(x).zero_()) for x in inputs]
            grouped = _grouped(
                inputs[1].shape[1], *tensors, layouts.lse_as_column(lse), layouts.lse_as_column(grad_lse), *sums
            )
            grad_out, q, k, v, out, lse, grad_lse, dq, dk, dv = grouped
            for rows, keys, row_band in _row_tiles(band, q, k, offsets):
                queries, grads, row_lse = widen(q[..., rows, :]), widen(grad_out[..., rows, :]), lse[..., rows, :]
                empty = row_lse.isinf()
                deltas = ((grads * out[..., rows, :]).sum(-1, keepdim=True) - grad_lse[..., rows, :]).masked_fill(
                    empty, 0
                )
                for tile, hidden in row_band.tiles():
                    tile_k, tile_v, tile_dk, tile_dv = (x[..., keys, :][..., tile, :] for x in (k, v, dk, dv))
                    exponents = (queries @ widen(tile_k).mT * scale - row_lse).clamp_(max=0)
                    weights = exponents.exp_().masked_fill_(hidden | empty, 0)
                    grad_scores = weights * (grads @ widen(tile_v).mT - deltas) * scale
                    dq[..., rows, :] += grad_scores @ widen(tile_k)
                    tile_dk += (grad_scores.mT @ queries).sum(2, keepdim=True)
                    tile_dv += (weights.mT @ grads).sum(2, keepdim=True)
            dq, dk, dv = (layouts.empty_following(x).copy_(total) for x, total in zip(inputs, sums, strict=True))
        return dq, dk, dv

    return differentiate


def _grouped(heads_kv: int, *tensors: Tensor) -> list[Tensor]:
    """Views of the form [batch, KV head, head of its group, row, column], from either layout."""
    dense = (x if x.dim() == 4 else x.transpose(0, 1)[None] for x in tensors)
    return [torch.unflatten(x, 1, (heads_kv, x.shape[1] // heads_kv)) for x in dense]


def _row_tiles(band: Band, q: Tensor, k: Tensor, offsets: Offsets) -> Iterator[tuple[slice, slice, RowBand]]:
    """Each tile's rows, the keys that any of them sees, and which of those each sees."""
    totals = q.shape[-2], k.shape[-2]
    query_ranges, key_ranges = (
        ([range(total)] for total in totals) if offsets is None else map(_ranges, offsets, totals)
    )
    for queries, keys in zip(query_ranges, key_ranges, strict=True):
        over = _C.Walk()
        over.b = over.h_k = over.h_h_k_ratio = 1
        over.total_q, over.page_size, over.tile_rows = len(queries), len(keys), _TILE_ROWS
        walk.derive_atoms(over, band)
        for index in range(over.num_atoms):
            atom = _C.dense_atom(over, index)
            first = queries.start + atom.first_row
            seen = slice(keys.start + atom.key_begin, keys.start + atom.key_end)
            yield slice(first, first + atom.num_rows), seen, RowBand(over, atom, q.device)


def _ranges(offsets: Tensor, total: int) -> list[range]:
    return [
        range(begin, min(end, total)) if 0 <= begin < end else range(0)
        for begin, end in itertools.pairwise(offsets.tolist())
    ]
