"""Dense and packed attention with torch operations, forward and backward. All heads take each tile together."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from atomattn import _C, layouts
from atomattn.backends import Attend, Differentiate, Offsets, Scoring
from atomattn.backends.torch_tiles import RowBand, Rows, Softmax, keyless_lse, widen
from atomattn.params import Band, walk

TILE_ROWS = 128


def prepare_attention(band: Band, *_: object) -> Attend:
    def attend(
        q: Tensor, k: Tensor, v: Tensor, offsets: Offsets, out: Tensor, lse: Tensor | None, scoring: Scoring
    ) -> None:
        lse = layouts.empty_lse(q) if lse is None else lse
        with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
            lse = layouts.lse_as_column(lse.copy_(keyless_lse(scoring, q)))
            q, k, v, out, lse = _grouped(k.shape[1], q, k, v, out.zero_(), lse)
            for rows, keys, queries, row_band in _row_tiles(band, q, k, offsets, scoring):
                softmax = Softmax(queries, v.shape[-1])
                softmax.attend(k[..., keys, :], v[..., keys, :], row_band)
                out[..., rows, :], lse[..., rows, 0] = softmax.result()

    return attend


def prepare_backward(band: Band, *_: object) -> Differentiate:
    def differentiate(
        tensors: tuple[Tensor, ...], lse: Tensor, grad_lse: Tensor | None, offsets: Offsets, scoring: Scoring
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        grad_out, *inputs, out = tensors
        with torch.no_grad(), torch.autocast(lse.device.type, enabled=False):
            deltas = torch.zeros_like(lse) if grad_lse is None else -grad_lse
            layouts.lse_as_column(deltas).add_((widen(grad_out) * out).sum(-1, keepdim=True))
            sums = [widen(layouts.empty_following(x).zero_()) for x in inputs]
            grad_out, q, k, dq, dk, dv = _grouped(inputs[1].shape[1], grad_out, *inputs[:2], *sums)
            for rows, keys, weights, _, grad_products in _tiles(band, tensors, lse, deltas, offsets, scoring):
                dq[..., rows, :] += grad_products @ widen(k[..., keys, :])
                dk[..., keys, :] += (grad_products.mT @ widen(q[..., rows, :])).sum(2, keepdim=True)
                dv[..., keys, :] += (weights.mT @ widen(grad_out[..., rows, :])).sum(2, keepdim=True)
            dq, dk, dv = (layouts.empty_following(x).copy_(total) for x, total in zip(inputs, sums, strict=True))
        return dq, dk, dv, deltas

    return differentiate


def mask_gradient(
    band: Band, tensors: tuple[Tensor, ...], lse: Tensor, deltas: Tensor, scoring: Scoring, shape: torch.Size
) -> Tensor:
    """The gradient of a float mask of this shape, whichever backend found the deltas."""
    total = lse.new_zeros((1, 1, 1, 1, *shape)[-4:])
    with torch.no_grad(), torch.autocast(lse.device.type, enabled=False):
        for tile in _tiles(band, tensors, lse, deltas, None, scoring):
            part = _along(_along(total, -2, tile.rows), -1, tile.keys)
            part += tile.grad_scores.flatten(1, 2).sum_to_size(part.shape)
    return total.view(shape)


class _Tile(NamedTuple):
    rows: slice
    keys: slice
    weights: Tensor  # after dropout
    grad_scores: Tensor
    grad_products: Tensor  # the gradients of q.k


def _tiles(
    band: Band, tensors: tuple[Tensor, ...], lse: Tensor, deltas: Tensor, offsets: Offsets, scoring: Scoring
) -> Iterator[_Tile]:
    columns = map(layouts.lse_as_column, (lse, deltas))
    grad_out, q, k, v, lse, deltas = _grouped(tensors[2].shape[1], *tensors[:4], *columns)
    for rows, seen, queries, row_band in _row_tiles(band, q, k, offsets, scoring):
        grads, row_lse = widen(grad_out[..., rows, :]), lse[..., rows, :]
        for place, keys, hidden in row_band.tiles():
            columns_of_k = slice(seen.start + place.start, seen.start + place.stop)
            capped = queries.capped_products(k[..., columns_of_k, :])
            scores, factors = queries.scores(capped, keys, hidden), queries.dropout_factors(keys)
            unseen = scores.isneginf() | row_lse.isinf()
            weights = (scores - row_lse).clamp_(max=0).exp_().masked_fill_(unseen, 0)
            grad_weights = grads @ widen(v[..., columns_of_k, :]).mT * factors
            grad_scores = (weights * (grad_weights - deltas[..., rows, :])).masked_fill_(unseen, 0)
            slope = scoring.scale * (1 - (capped / scoring.softcap) ** 2 if scoring.softcap else 1)
            yield _Tile(rows, columns_of_k, weights * factors, grad_scores, grad_scores * slope)


def count_pairs(band: Band, q: Tensor, k: Tensor, offsets: Offsets) -> int:
    """How many pairs of a row and a key lie in the band."""
    one_q, one_k = (torch.empty(1, 1, 1, x.shape[2 if offsets is None else 0], 0, device=q.device) for x in (q, k))
    bands = (tile[3] for tile in _row_tiles(band, one_q, one_k, offsets, Scoring(1.0)))
    return sum(int((x.end - x.begin).sum()) for x in bands) * math.prod(q.shape[offsets is not None : 2])


def _grouped(heads_kv: int, *tensors: Tensor) -> list[Tensor]:
    """Views of the form [batch, KV head, head of its group, row, column], from either layout."""
    dense = (x if x.dim() == 4 else x.transpose(0, 1)[None] for x in tensors)
    return [torch.unflatten(x, 1, (min(heads_kv, x.shape[1]), -1)) for x in dense]


def _along(tensor: Tensor, dim: int, part: slice) -> Tensor:
    """Slices a dimension, unless it is broadcast."""
    return tensor if tensor.shape[dim] == 1 else tensor.narrow(dim, part.start, part.stop - part.start)


def _row_tiles(
    band: Band, q: Tensor, k: Tensor, offsets: Offsets, scoring: Scoring
) -> Iterator[tuple[slice, slice, Rows, RowBand]]:
    """Each tile's rows in q, the rows of k that any of them sees, its queries, and which keys each of them sees."""
    totals, spans = (q.shape[-2], k.shape[-2]), None if offsets is None else offsets[2]
    query_ranges, key_ranges = (
        ([range(total)] for total in totals) if offsets is None else map(_ranges, offsets[:2], totals)
    )
    heads = torch.arange(math.prod(q.shape[1:3]), device=q.device).view(*q.shape[1:3], 1, 1)
    indices = torch.arange(math.prod(q.shape[:-1]), device=q.device).view(*q.shape[:-1], 1)
    masks = _grouped(k.shape[1], scoring.mask) if scoring.mask is not None else []
    for queries, keys in zip(query_ranges, key_ranges, strict=True):
        over = _C.Walk()
        over.b = over.h_k = over.h_h_k_ratio = 1
        over.total_q, over.page_size, over.tile_rows = len(queries), len(keys), TILE_ROWS
        walk.derive_atoms(over, band)
        for index in range(over.num_atoms):
            atom = _C.dense_atom(over, index)
            rows = slice(queries.start + atom.first_row, queries.start + atom.first_row + atom.num_rows)
            positions = torch.arange(atom.num_rows, device=q.device)[:, None] + atom.first_row + over.causal_offset
            row_band = RowBand.of(over, atom, q.device)
            if spans is not None:
                row_band = _with_spans(row_band, spans[rows].clamp(0, len(keys)))
            seen = slice(keys.start + row_band.keys.start, keys.start + row_band.keys.stop)
            mask = [_along(x, -2, rows) for x in masks]
            yield rows, seen, Rows(scoring, q[..., rows, :], heads, positions, indices[..., rows, :], *mask), row_band


def _with_spans(band: RowBand, spans: Tensor) -> RowBand:
    """A span that is not empty holds its own token, as the band does, so the two make one interval."""
    start, stop = spans.T[..., None]
    begin = torch.where(start < stop, band.begin.minimum(start), band.begin)
    end = torch.where(start < stop, band.end.maximum(stop), band.end)
    return RowBand(range(int(begin.min()), int(end.max())), begin, end)


def _ranges(offsets: Tensor, total: int) -> list[range]:
    return [
        range(begin, min(end, total)) if 0 <= begin < end else range(0)
        for begin, end in itertools.pairwise(offsets.tolist())
    ]
