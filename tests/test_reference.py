"""The oracle is checked against things it shares no code with: masks written by hand, and torch's own attention."""

import math

import pytest
import torch
import torch.nn.functional as F
from batches import make_batch

from atomattn import reference


def random_qkv(rows, keys, heads=(4, 2), head_dim=8, head_dim_v=6):
    shapes = (heads[0], rows, head_dim), (heads[1], keys, head_dim), (heads[1], keys, head_dim_v)
    return [torch.randn(2, *shape, dtype=torch.float64) for shape in shapes]


@pytest.mark.parametrize(
    ("options", "picture"),
    [
        ({}, "#### ####"),
        ({"causal": True}, "###. ####"),
        ({"causal": True}, ".. .. #. ##"),
        ({"causal": True, "causal_offset": 0}, "#... ##.."),
        ({"causal": True, "causal_offset": -1}, ".... #..."),
        ({"causal": True, "window": (1, 0)}, ".##.. ..##. ...##"),
        ({"causal": True, "window": (1, 1)}, ".##.. ..##. ...##"),
        ({"window": (1, 1)}, ".###. ..### ...##"),
        ({"window": (0, 0)}, "..#.. ...#. ....#"),
        ({"window": (-1, 1)}, "####. ##### #####"),
        ({"window": (0, -1)}, "..### ...## ....#"),
        ({"chunk": 2}, "##... ..##. ..##. ....#"),
        ({"chunk": 3, "causal": True}, "##... ###.. ...#. ...##"),
        ({"chunk": 2}, ".. ## ##"),
        ({"window": (0, 0), "spans": torch.tensor([[0, 0], [1, 4], [1, 4], [3, 3]])}, "#... .### .### ...#"),
        ({"causal": True, "mask": torch.tensor([True, False, True])}, "#.. #.#"),
        ({"mask": torch.tensor([[-3.0], [-math.inf]])}, "### ..."),
        ({"window": (1, 100)}, "## ## ## ## ## ## ## ##"),
    ],
    ids=lambda x: x if isinstance(x, str) else "-".join(x),
)
def test_rows_see_the_pictured_keys(options, picture):
    expected = torch.tensor([[key == "#" for key in row] for row in picture.split()])
    rows, keys = expected.shape
    q, k, _ = random_qkv(rows, keys)
    one_hot_values = torch.eye(keys, dtype=torch.float64).expand(2, 2, keys, keys)
    weights = reference.attention(q, k, one_hot_values, **options)
    assert torch.equal(weights > 0, expected.expand_as(weights))


@pytest.mark.parametrize("scale", [None, 0.7, -0.7, 0.0])
def test_matches_torch(scale):
    q, k, v = random_qkv(5, 9)
    expected = F.scaled_dot_product_attention(q * (8**-0.5 if scale is None else scale), k, v, scale=1, enable_gqa=True)
    torch.testing.assert_close(reference.attention(q, k, v, scale=scale), expected)


def test_lse_is_the_natural_log_sum_exp():
    q, k, v = random_qkv(5, 5, heads=(2, 2))
    _, lse = reference.attention(q, k, v, causal=True, scale=0.3, return_lse=True)
    torch.testing.assert_close(lse, (0.3 * q @ k.mT).exp().tril().sum(-1).log())


def test_score_variants_follow_their_formula():
    q, k, v = random_qkv(3, 5, heads=(2, 2))
    slopes, sinks, bias = (torch.randn(shape, dtype=torch.float64) for shape in (2, 2, (3, 5)))
    distances = torch.tensor([[2, 1, 0, 1, 2], [3, 2, 1, 0, 1], [4, 3, 2, 1, 0]])
    terms = (1.5 * torch.tanh(0.3 * q @ k.mT / 1.5) - slopes[:, None, None] * distances + bias).exp()
    sums = terms.sum(-1) + sinks.exp()[:, None]
    options = {"scale": 0.3, "softcap": 1.5, "alibi_slopes": slopes, "mask": bias, "sinks": sinks}
    result = reference.attention(q, k, v, return_lse=True, **options)
    torch.testing.assert_close(result, (terms / sums[..., None] @ v, sums.log()))


@pytest.mark.parametrize("options", [{}, {"window": (2, 0)}, {"chunk": 4}], ids=str)
def test_a_tree_node_equals_its_path_decoded_alone(options):
    cached, paths = 6, [[0], [0, 1], [0, 2], [0, 2, 3], [0, 1, 4]]
    tree = torch.tensor([[node in path for node in range(6)] for path in paths])
    q, k, v = (x[:1] for x in random_qkv(5, cached + 5))
    metadata = torch.tensor([0, 5]), torch.tensor([cached + 5]), torch.tensor([[0]])
    paged = q[0].transpose(0, 1), k.transpose(1, 2), v.transpose(1, 2)
    out = reference.paged_attention(*paged, *metadata, tree_mask=tree, **options)
    for node, path in enumerate(paths):
        keys = [*range(cached), *(cached + step for step in path)]
        alone = reference.attention(q[:, :, [node]], k[:, :, keys], v[:, :, keys], causal=True, **options)
        torch.testing.assert_close(out[node], alone[0, :, 0])


def test_16_bit_inputs_give_a_float32_lse(dtype):
    out, lse = reference.attention(*(x.to(dtype) for x in random_qkv(3, 4)), return_lse=True)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)


@pytest.mark.parametrize("keys", [0, 2])
def test_rows_without_keys(keys):
    q, k, v = random_qkv(5, keys)
    empty = slice(5 - keys)
    out, lse = reference.attention(q, k, v, causal=True, return_lse=True)
    grads = reference.attention_backward(torch.ones_like(out), q, k, v, grad_lse=torch.ones_like(lse), causal=True)
    assert not out[:, :, empty].any()
    assert lse[:, :, empty].isneginf().all()
    assert not grads[0][:, :, empty].any()
    assert all(grad.isfinite().all() for grad in grads)


def test_blocks_of_rows_change_nothing(monkeypatch):
    q, k, v = random_qkv(11, 13)
    options = {"window": (3, 1), "mask": torch.randn(11, 13), "dropout_p": 0.3, "dropout_seed": torch.tensor([5])}
    whole = reference.attention(q, k, v, return_lse=True, **options)
    monkeypatch.setattr(reference, "_SCORES_PER_BLOCK", 2 * 4 * 13 * 3)
    torch.testing.assert_close(reference.attention(q, k, v, return_lse=True, **options), whole)


@pytest.mark.parametrize("lse_weight", [0, 1], ids=["out", "out-and-lse"])
def test_backward_matches_finite_differences(lse_weight):
    options = {"causal": True, "causal_offset": 1, "window": (2, 0), "scale": 0.4}
    inputs, direction = random_qkv(5, 7), random_qkv(5, 7)
    grad_out, grad_lse = (torch.randn_like(x) for x in reference.attention(*inputs, return_lse=True, **options))

    def loss(step):
        moved = (x + step * dx for x, dx in zip(inputs, direction, strict=True))
        out, lse = reference.attention(*moved, return_lse=True, **options)
        return (out * grad_out).sum() + lse_weight * (lse * grad_lse).sum()

    grads = reference.attention_backward(grad_out, *inputs, grad_lse=grad_lse if lse_weight else None, **options)
    slope = sum((grad * dx).sum() for grad, dx in zip(grads, direction, strict=True))
    torch.testing.assert_close(slope, (loss(1e-6) - loss(-1e-6)) / 2e-6)


@pytest.mark.parametrize("options", [{"causal": True}, {"causal": False}, {"causal": False, "window": (5, 1)}], ids=str)
def test_paged_equals_dense_on_the_gathered_pages(options):
    requests = [(3, 21), (0, 9), (6, 4), (2, -1), (1, 8)]
    batch = make_batch(requests, "cpu", dtype=torch.float64, head_dim=8, page_size=4, tokens=14, **options)
    expected_out = torch.zeros(14, 8, 8, dtype=torch.float64)
    expected_lse = torch.full((8, 14), -math.inf, dtype=torch.float64)
    for request in (0, 2, 4):
        rows, kv_len = batch.rows(request), requests[request][1]
        pages = batch.block_table[request].clamp(0, len(batch.k_cache) - 1)
        k, v = (cache[pages].flatten(0, 1)[:kv_len].nan_to_num(7.0) for cache in (batch.k_cache, batch.v_cache))
        dense = (x.transpose(0, 1)[None] for x in (batch.q[rows], k, v))
        out, lse = reference.attention(*dense, return_lse=True, **options)
        expected_out[rows], expected_lse[:, rows] = out[0].transpose(0, 1), lse[0]

    result = reference.paged_attention(*batch.tensors, *batch.metadata, return_lse=True, **options)
    torch.testing.assert_close(result, (expected_out, expected_lse))
