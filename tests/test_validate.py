"""The checks of device metadata, which pass whatever the interface allows and name the first value that it does not."""

import re

import pytest
import torch
from batches import make_batch, random_spans, random_trees
from problems import make_problem

from atomattn import validate

REQUESTS = [(1, 70), (0, 0), (2, -1), (6, 100), (20, 20)]


def check(batch):
    validate.paged(batch.q, batch.k_cache, *batch.metadata, window=batch.window, **batch.extras)


def refusal(text):
    return pytest.raises(ValueError, match=re.escape(text))


@pytest.mark.parametrize("band", [{}, {"window": (17, 0)}, {"chunk": 48}, {"window": (60, 0), "chunk": 48}], ids=str)
@pytest.mark.parametrize("extra", [None, "spans", "tree_mask"])
def test_exactly_the_entries_that_some_token_sees_must_be_pages(device, band, extra):
    extras = {"spans": random_spans(REQUESTS, device), "tree_mask": random_trees(REQUESTS, 6, device)}
    batch = make_batch(REQUESTS, device, tokens=33, **band, **({extra: extras[extra]} if extra else {}))
    check(batch)
    table, pages = batch.block_table, len(batch.k_cache)
    for request, column in ((table > 0) & (table < pages)).nonzero().flip(0).tolist():
        table[request, column] = junk = pages if column % 2 else -1
        with refusal(f"block_table[{request}, {column}] is {junk}, but the cache has {pages} pages"):
            check(batch)


@pytest.mark.parametrize(
    ("name", "index", "value", "reason"),
    [
        ("cu_seqlens_q", 0, -1, "q has 29 rows"),
        ("cu_seqlens_q", 5, 30, "q has 29 rows"),
        ("cu_seqlens_q", 4, 2, "an earlier offset is larger"),
        ("kv_lens", 1, -2, "a length must be at least -1"),
        ("kv_lens", 0, 113, "a row of block_table holds only 112 keys"),
        ("kv_lens", 4, 19, "a length must include its request's new tokens"),
    ],
)
def test_offsets_and_lengths(device, name, index, value, reason):
    batch = make_batch(REQUESTS, device)
    getattr(batch, name)[index] = value
    with refusal(f"{name}[{index}] is {value}, but {reason}"):
        check(batch)


@pytest.mark.parametrize("span", [[-1, 99], [96, 99], [90, 95], [95, 101]], ids=str)
def test_spans(device, span):
    batch = make_batch(REQUESTS, device, spans=random_spans(REQUESTS, device))
    batch.extras["spans"][4] = torch.tensor(span)  # Its token is at position 95.
    with refusal(f"spans[4] is {span}"):
        check(batch)


@pytest.mark.parametrize(
    "row", [[1, 1, 0, 0], [0, 1, 0, 1], [1, 1, 1, 1]], ids=["not-itself", "no-grandparent", "two-parents"]
)
def test_trees(device, row):
    tree = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], row], dtype=torch.bool, device=device)
    with refusal(f"tree_mask[3] is {row}"):
        check(make_batch([(4, 9)], device, tree_mask=tree))


def test_packed(device):
    problem = make_problem([(3, 9), (0, 0), (5, 2)], device, padding=(1, 2))
    spans = torch.zeros(len(problem.q), 2, dtype=torch.int32, device=device)
    spans[:2, 1] = 7  # The first row is outside every sequence.
    validate.packed(problem.q, problem.k, **problem.offsets, spans=spans)
    spans[2, 1] = 7
    with refusal("spans[2] is [0, 7]"):
        validate.packed(problem.q, problem.k, **problem.offsets, spans=spans)
    with refusal("cu_seqlens_k[1] is 10, but k has 9 rows"):
        validate.packed(problem.q, problem.k[:9], **problem.offsets)


def test_slots(device):
    cache = torch.empty(3, 4, 1, 8, device=device)
    for good in ([], [11, -1, 0, -1]):
        validate.slots(cache, torch.tensor(good, dtype=torch.int64, device=device))
    for bad, text in (([0, 12], "slots[1] is 12"), ([-2], "slots[0] is -2"), ([7, 3, 7, 3], "slots[2] is 7")):
        with refusal(text):
            validate.slots(cache, torch.tensor(bad, device=device))
