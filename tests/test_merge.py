"""`merge_states` against its definition."""

import pytest
import torch
from views import VIEWS, gaps_are_untouched

from atomattn import _C, merge_states, reference
from atomattn.params import merge_params
from atomattn.params.ops import moved_merge_params

PACKED, DENSE = (37, 3, 64), (2, 3, 5, 72)
layouts = pytest.mark.parametrize("shape", [PACKED, DENSE], ids=["packed", "dense"])


def states(device, count=3, shape=PACKED, dtype=torch.bfloat16):
    lse_shape = shape[1::-1] if len(shape) == 3 else shape[:-1]
    outs = [torch.randn(shape).to(device, dtype) for _ in range(count)]
    lses = [(3 * torch.randn(lse_shape)).to(device, torch.promote_types(dtype, torch.float32)) for _ in range(count)]
    return outs, lses


def per_row(values):
    return values.T if values.dim() == 2 else values


def exact_merge(outs, lses):
    """The definition, in float64 on the CPU. Every row needs a key."""
    outs, lses = ([x.cpu().double() for x in group] for group in (outs, lses))
    lse = torch.stack(lses).logsumexp(0)
    return sum(per_row(part_lse - lse).exp()[..., None] * out for out, part_lse in zip(outs, lses, strict=True)), lse


def assert_rounded_once(actual, exact):
    for result, expected in zip(actual, exact, strict=True):
        rounding = torch.finfo(result.dtype).eps / 2
        torch.testing.assert_close(result.cpu().double(), expected.double(), rtol=rounding + 5e-6, atol=1e-5)


@layouts
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("count", [1, 2, 8, 9, 23])
def test_any_number_of_parts(device, shape, dtype, count):
    outs, lses = states(device, count, shape, dtype)
    out, lse = merge_states(outs, lses)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    assert_rounded_once((out, lse), exact_merge(outs, lses))


@pytest.mark.parametrize("shape", [(0, 3, 64), (2, 0, 5, 64), (1, 1, 8), (5, 2, 13), (70000, 1, 8)], ids=str)
def test_extreme_shapes(device, shape):
    outs, lses = states(device, 2, shape)
    assert_rounded_once(merge_states(outs, lses), exact_merge(outs, lses))


def test_merged_shards_equal_attention_over_all_keys(device):
    q, k, v = torch.randn(2, 4, 9, 32), torch.randn(2, 2, 50, 32), torch.randn(2, 2, 50, 32)
    shards = [reference.attention(q, k[:, :, s], v[:, :, s], return_lse=True) for s in (slice(7), slice(7, 50))]
    outs, lses = ([x.to(device) for x in group] for group in zip(*shards, strict=True))
    assert_rounded_once(merge_states(outs, lses), reference.attention(q, k, v, return_lse=True))


@pytest.mark.parametrize("shift", [-3e4, 3e4])
def test_huge_lses(device, shift):
    outs, lses = states(device, dtype=torch.float32)
    lses = [lse + shift for lse in lses]
    assert_rounded_once(merge_states(outs, lses), exact_merge(outs, lses))


@layouts
@pytest.mark.parametrize("empty", [-torch.inf, torch.inf])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_part_without_keys_counts_for_nothing(device, shape, empty, position):
    outs, lses = states(device, 2, shape)
    exact = exact_merge(outs, lses)
    outs.insert(position, torch.full_like(outs[0], torch.nan))
    lses.insert(position, torch.full_like(lses[0], empty))
    assert_rounded_once(merge_states(outs, lses), exact)


@pytest.mark.parametrize("count", [1, 3, 9])
def test_a_row_without_keys_is_zero(device, count):
    outs, lses = states(device, count)
    exact_out, exact_lse = exact_merge(outs, lses)
    exact_out[4, 1], exact_lse[1, 4] = 0, -torch.inf
    for out, lse in zip(outs, lses, strict=True):
        out[4, 1], lse[1, 4] = torch.nan, -torch.inf
    out, lse = merge_states(outs, lses)
    assert_rounded_once((out, lse), (exact_out, exact_lse))
    assert not out[4, 1].any()


def test_a_nan_lse_spoils_its_own_row_only(device):
    outs, lses = states(device)
    lses[0][1, 4] = torch.nan
    out, lse = merge_states(outs, lses)
    assert lse.isnan().nonzero().tolist() == [[1, 4]]
    assert out.isnan().any(-1).nonzero().tolist() == [[4, 1]]


@layouts
@pytest.mark.parametrize("view", VIEWS)
def test_any_view(device, shape, view):
    outs, lses = states(device, 3, shape)
    exact = exact_merge(outs, lses)
    target = VIEWS[view](torch.full_like(outs[0], torch.nan))
    out, lse = merge_states(outs, lses, out=target)
    assert out is target
    assert gaps_are_untouched(out)
    assert_rounded_once((out, lse), exact)

    outs[2], lses[1] = VIEWS[view](outs[2]), VIEWS[view](lses[1])
    assert_rounded_once(merge_states(outs, lses), exact)


@pytest.mark.parametrize(("count", "alias"), [(2, 0), (2, 1), (11, 0), (11, 10)])
def test_out_may_be_a_part(device, count, alias):
    outs, lses = states(device, count)
    exact = exact_merge(outs, lses)
    _, lse = merge_states(outs, lses, out=outs[alias])
    assert_rounded_once((outs[alias], lse), exact)


@layouts
@pytest.mark.parametrize("in_place", [False, True])
def test_gradients(device, shape, in_place):
    outs, lses = states(device, 3, shape, torch.float32)
    leaves = [x.requires_grad_() for x in outs + lses]
    upstream = torch.randn_like(outs[0]), torch.randn_like(lses[0])
    exact = torch.autograd.grad(exact_merge(outs, lses), leaves, [x.cpu().double() for x in upstream])
    parts = [out.clone() for out in outs]
    actual = torch.autograd.grad(merge_states(parts, lses, out=parts[1] if in_place else None), leaves, upstream)
    torch.testing.assert_close(actual, exact, rtol=1e-4, atol=1e-4)


def test_rows_without_keys_get_zero_gradients(device, dtype):
    outs, lses = states(device, 2, dtype=dtype)
    for out, lse, rows in zip(outs, lses, (slice(5), slice(2)), strict=True):
        out[rows], lse[:, rows] = torch.nan, -torch.inf
    leaves = [x.requires_grad_() for x in outs + lses]
    out, lse = merge_states(outs, lses)
    (out.sum() + lse.sum()).backward()
    assert all(leaf.grad.isfinite().all() for leaf in leaves)
    for out, lse in zip(outs, lses, strict=True):
        assert not out.grad[lse.T.isinf()].any()
        assert not lse.grad[lse.isinf()].any()
    assert (outs[1].grad[2:5] == 1).all()
    assert (lses[1].grad[:, 2:5] == 1).all()


def test_first_and_second_derivatives_match_finite_differences():
    def merge(a, b, lse_a, lse_b):
        return merge_states([a, b], [lse_a, lse_b])

    outs, lses = states("cpu", 2, (3, 2, 4), torch.float64)
    leaves = [x.requires_grad_() for x in outs + lses]
    assert torch.autograd.gradcheck(merge, leaves)
    assert torch.autograd.gradgradcheck(merge, leaves)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("outs", torch.stack, TypeError, "outs must be a list or tuple"),
        ("outs", lambda xs: [], ValueError, "outs and lses must have the same length"),
        ("outs", lambda xs: [None, xs[1]], TypeError, r"outs\[0\] must be a tensor"),
        ("outs", lambda xs: [x[0] for x in xs], ValueError, r"outs\[0\] must have the shape"),
        ("outs", lambda xs: [x[..., :0] for x in xs], ValueError, "outs' head size must be at least 1"),
        ("outs", lambda xs: [x.int() for x in xs], TypeError, "outs must have the dtype"),
        ("outs", lambda xs: [xs[0], xs[1].half()], TypeError, r"outs\[1\] must have the dtype"),
        ("outs", lambda xs: [xs[0], xs[1][:5]], ValueError, r"outs\[1\] must have tokens = 37"),
        ("lses", lambda xs: xs[:1], ValueError, "outs and lses must have the same length"),
        ("lses", lambda xs: [x.T for x in xs], ValueError, r"lses\[0\] must have heads = 3"),
        ("lses", lambda xs: [x.half() for x in xs], TypeError, "lses must have the dtype"),
        ("lses", lambda xs: [xs[0], xs[1].to("meta")], ValueError, r"lses\[1\] must be on the device"),
        ("out", lambda x: x[..., :32], ValueError, "out must have head size = 64"),
        ("out", lambda x: x[:1].expand_as(x), ValueError, "out is written to"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(device, name, spoil, error, message):
    outs, lses = states(device, 2)
    args = {"outs": outs, "lses": lses, "out": torch.zeros_like(outs[0])}
    with pytest.raises(error, match=message):
        merge_states(**{**args, name: spoil(args[name])})
    assert not args["out"].any()


@pytest.mark.parametrize(
    ("shape", "rows", "o_strides", "lse_strides"),
    [(PACKED, [1, 37, 3], [0, 192, 64, 1], [0, 1, 37]), (DENSE, [2, 3, 5], [1080, 360, 72, 1], [15, 5, 1])],
)
def test_params_fields(shape, rows, o_strides, lse_strides):
    outs, lses = states("cpu", 3, shape)
    outs[1], outs[2] = outs[1].half(), outs[2].float()
    params = merge_params(outs[:2], lses[:2], outs[2], lses[2])

    assert (params.num_parts, params.rows, params.d) == (2, rows, shape[-1])
    described = [*params.parts, params.merged]
    assert [state.o_type.name for state in described] == ["bfloat16", "float16", "float32"]
    for state, out, lse in zip(described, outs, lses, strict=True):
        assert (state.o_ptr, state.lse_ptr) == (out.data_ptr(), lse.data_ptr())
        assert (state.o_strides, state.lse_strides) == (o_strides, lse_strides)


def test_params_refuse_more_parts_than_one_launch_takes():
    outs, lses = states("cpu", _C.MAX_MERGE_PARTS + 1)
    with pytest.raises(ValueError, match="parts must number at most"):
        merge_params(outs, lses, outs[0], lses[0])


@pytest.mark.cuda
def test_graph_replay_sees_new_data():
    outs, lses = states("cuda", 10)
    merge_states(outs, lses)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        merged = merge_states(outs, lses)
    for x in outs + lses:
        x.normal_()
    graph.replay()
    assert_rounded_once(merged, exact_merge(outs, lses))


def test_moved_params_leave_their_model_alone():
    old, new = ([torch.empty(3, 2, 8) for _ in range(3)] + [torch.empty(2, 3) for _ in range(3)] for _ in range(2))
    model = merge_params(old[:2], old[3:5], old[2], old[5])
    moved = moved_merge_params(model, new[:2], new[3:5], new[2], new[5])
    for params, tensors in ((model, old), (moved, new)):
        states = [*params.parts, params.merged]
        assert [x.o_ptr for x in states] + [x.lse_ptr for x in states] == [x.data_ptr() for x in tensors]
