"""Attention in tiles of keys, with torch operations. Tensors are [..., rows or keys, columns]."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from atomattn import _C, dropout, layouts
from atomattn.backends import LOWEST_SCORE, Scoring

TILE_KEYS = 512

# An output and its LSE, in float32 or wider.
State = tuple[Tensor, Tensor]


class RowBand(NamedTuple):
    """The interval that each row sees of some of its sequence's keys. `begin` and `end` are columns."""

    keys: range
    begin: Tensor
    end: Tensor

    @staticmethod
    def of(walk: _C.Walk, atom: _C.Atom, device: torch.device) -> "RowBand":
        begin, end = torch.tensor(_C.visible_keys(walk, atom), device=device)[..., None]
        return RowBand(range(atom.key_begin, atom.key_end), begin, end)

    def tiles(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each tile's place among these keys, its keys, and which of them each row must not see."""
        for first in range(0, len(self.keys), TILE_KEYS):
            place = slice(first, min(first + TILE_KEYS, len(self.keys)))
            keys = torch.arange(place.start, place.stop, device=self.begin.device) + self.keys.start
            yield place, keys, (keys < self.begin) | (keys >= self.end)


def in_whole_tiles(band: RowBand, k: Tensor, v: Tensor) -> tuple[RowBand, tuple[Tensor, Tensor]]:
    """Pads a band's keys with hidden zeros, so that its tiles count from key 0."""
    before, after = band.keys.start % TILE_KEYS, -band.keys.stop % TILE_KEYS
    k, v = (torch.nn.functional.pad(x, (0, 0, before, after)) for x in (k, v))
    return band._replace(keys=range(band.keys.start - before, band.keys.stop + after)), (k, v)


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def keyless_lse(scoring: Scoring, q: Tensor) -> Tensor:
    """The LSE of rows without keys, as a column over the heads."""
    if scoring.sinks is None:
        return q.new_full((q.shape[1], 1), -torch.inf, dtype=layouts.lse_dtype(q))
    return scoring.sinks[:, None]


class Rows:
    """Some queries, and what their scores depend on.

    The heads, the positions and the flat indices into the LSE are columns that broadcast over q. The mask holds these
    rows, over all the keys of their sequence.
    """

    def __init__(
        self,
        scoring: Scoring,
        q: Tensor,
        heads: Tensor,
        positions: Tensor,
        indices: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> None:
        self.scoring, self.q, self.heads = scoring, widen(q), heads
        self.positions, self.indices, self.mask = positions, indices, mask

    def capped_products(self, k: Tensor) -> Tensor:
        products, cap = self.q @ widen(k).mT * self.scoring.scale, self.scoring.softcap
        return (products / cap).tanh_() * cap if cap else products

    def scores(self, capped: Tensor, keys: Tensor, hidden: Tensor) -> Tensor:
        """Adds the biases. A hidden key gets -inf, whatever its product was."""
        if self.scoring.alibi_slopes is not None:
            capped = capped - self.scoring.alibi_slopes[self.heads] * (self.positions - keys).abs()
        if self.mask is not None:
            mask = self.mask if self.mask.shape[-1] == 1 else self.mask[..., keys]
            if mask.is_floating_point():
                headroom = torch.finfo(torch.float32).eps / torch.finfo(capped.dtype).eps
                capped, hidden = (capped + mask).clamp_(min=LOWEST_SCORE * headroom), hidden | mask.isneginf()
            else:
                hidden = hidden | ~mask
        return capped.masked_fill(hidden, -torch.inf)

    def dropout_factors(self, keys: Tensor) -> Tensor | float:
        seed, p = self.scoring.dropout_seed, self.scoring.dropout_p
        if seed is None or self.indices is None:
            return 1.0
        return dropout.kept(seed, p, self.indices, keys).to(self.q.dtype) / (1 - p)


class Softmax:
    """A running softmax over tiles of scores, with its weighted sum of values."""

    def __init__(self, rows: Rows, head_dim_v: int) -> None:
        self.rows, q = rows, rows.q
        self.top = q.new_full((*q.shape[:-1], 1), torch.finfo(q.dtype).min)
        self.sum = torch.zeros_like(self.top)
        self.values = q.new_zeros(*q.shape[:-1], head_dim_v)
        if rows.scoring.sinks is not None:
            self._weigh(rows.scoring.sinks[rows.heads])

    def attend(self, k: Tensor, v: Tensor, band: RowBand) -> None:
        """k and v hold the band's keys."""
        for place, keys, hidden in band.tiles():
            weights = self._weigh(self.rows.scores(self.rows.capped_products(k[..., place, :]), keys, hidden))
            self.values += (weights * self.rows.dropout_factors(keys)) @ widen(v[..., place, :])

    def result(self) -> State:
        return self.values / self.sum.masked_fill(self.sum == 0, 1), (self.top + self.sum.log()).squeeze(-1)

    def _weigh(self, scores: Tensor) -> Tensor:
        top = torch.maximum(self.top, scores.amax(-1, keepdim=True))
        weights, decay = (scores - top).exp_(), (self.top - top).exp_()
        self.top, self.sum, self.values = top, self.sum * decay + weights.sum(-1, keepdim=True), self.values * decay
        return weights
