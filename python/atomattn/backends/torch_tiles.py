"""Attention in tiles of keys, with torch operations. Tensors are [..., rows or keys, columns]."""

from collections.abc import Iterator

import torch
from torch import Tensor

from atomattn import _C

_TILE_KEYS = 512

# An output and its LSE, in float32 or wider.
State = tuple[Tensor, Tensor]


class RowBand:
    """The keys that each row of an atom sees, counted from the atom's first key."""

    def __init__(self, walk: _C.Walk, atom: _C.Atom, device: torch.device) -> None:
        self.begin, self.end = (torch.tensor(_C.visible_keys(walk, atom), device=device) - atom.key_begin)[..., None]
        self.size: int = atom.key_end - atom.key_begin

    def tiles(self) -> Iterator[tuple[slice, Tensor]]:
        """Each tile's keys, and which of them each row must not see."""
        for first in range(0, self.size, _TILE_KEYS):
            end = min(first + _TILE_KEYS, self.size)
            keys = torch.arange(first, end, device=self.begin.device)
            yield slice(first, end), (keys < self.begin) | (keys >= self.end)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class Softmax:
    """A running softmax over tiles of scores, with its weighted sum of values."""

    def __init__(self, q: Tensor, head_dim_v: int) -> None:
        self.top = q.new_full((*q.shape[:-1], 1), torch.finfo(q.dtype).min)
        self.sum = torch.zeros_like(self.top)
        self.values = q.new_zeros(*q.shape[:-1], head_dim_v)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, band: RowBand, scale: float) -> None:
        for keys, hidden in band.tiles():
            scores = (q @ widen(k[..., keys, :]).mT * scale).masked_fill_(hidden, -torch.inf)
            top = torch.maximum(self.top, scores.amax(-1, keepdim=True))
            weights, decay = (scores - top).exp_(), (self.top - top).exp_()
            self.top, self.sum = top, self.sum * decay + weights.sum(-1, keepdim=True)
            self.values = self.values * decay + weights @ widen(v[..., keys, :])

    def result(self) -> State:
        return self.values / self.sum.masked_fill(self.sum == 0, 1), (self.top + self.sum.log()).squeeze(-1)
