"""The band and its mirror image, against the definition."""

import random

import pytest
import torch

from atomattn import _C
from atomattn.params import Band, walk


def pairs_seen(band, rows, columns):
    over = _C.Walk()
    over.b = over.h_k = over.h_h_k_ratio = 1
    over.total_q, over.page_size, over.tile_rows = rows, columns, 16
    walk.derive_atoms(over, band)
    seen = torch.zeros(rows, columns, dtype=torch.bool)
    for index in range(over.num_atoms):
        atom = _C.dense_atom(over, index)
        for row, (begin, end) in enumerate(zip(*_C.visible_keys(over, atom), strict=True), atom.first_row):
            seen[row, begin:end] = True
    return seen


@pytest.mark.parametrize("seed", range(100))
def test_both_walks_see_the_same_pairs(seed):
    rng = random.Random(seed)
    queries, keys, offset = rng.randint(1, 70), rng.randint(1, 70), rng.choice([None, rng.randint(-40, 40)])
    left, right = (rng.choice([-1, -1, 0, 9]) for _ in "lr")
    band = Band(rng.random() < 0.5, left, right, offset, chunk=rng.choice([0, 1, 7, 32, 1000]))

    position, key = torch.arange(queries)[:, None] + (keys - queries if offset is None else offset), torch.arange(keys)
    expected = ((key <= position) | (not band.causal)) & ((key >= position - left) | (left < 0))
    expected &= (key <= position + right) | (right < 0)
    if band.chunk:
        expected &= key // band.chunk == position // band.chunk
    assert torch.equal(pairs_seen(band, queries, keys), expected)
    assert torch.equal(pairs_seen(band.mirrored(), keys, queries), expected.T)
