"""What dense and packed attention have in common: scores, views, determinism and their place in autograd."""

import math
from dataclasses import replace

import pytest
import torch
from accuracy import assert_close_to_float32, assert_same_bits
from jumps import JUMPS, add_score_jumps
from problems import KERNEL_SIZES, KINDS, LONG, SHORT, Results, check_random_problem, make_problem
from schedules import SCHEDULES, backward_in_parts, backward_schedule
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from views import VIEWS

from atomattn import attention, merge_states, params

TENSORS = ("q", "k", "v", "grad_out")


def over(kinds):
    return pytest.mark.parametrize("lengths", kinds.values(), ids=kinds)


def with_each(problem, view, names=TENSORS):
    return replace(problem, **{name: view(getattr(problem, name)) for name in names})


@over(KINDS)
@pytest.mark.parametrize("size", [64, 128])
def test_only_long_keys_take_the_fused_backward_pass(lengths, size):
    """The other tests rely on this to reach both paths."""
    problem = make_problem(lengths, "cpu", sizes=(size, size))
    tensors, band = (problem.grad_out, *problem.inputs, problem.grad_out), params.Band(causal=True)
    sequences = len(lengths) if problem.offsets else None
    for deterministic in (False, True):
        built = params.backward_params(*tensors, band, sequences=sequences, deterministic=deterministic).params
        assert bool(built.dq_accum_ptr) == (lengths in LONG.values() and not deterministic)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_any_schedule_can_be_forced(schedule):
    problem = make_problem(SHORT["dense"], "cpu")
    with backward_schedule(schedule):
        built = params.backward_params(problem.grad_out, *problem.inputs, problem.grad_out, params.Band()).params
    assert (bool(built.dq_accum_ptr), built.side_by_side) == (schedule == "fused", schedule == "side-by-side")


def test_parts_can_be_forced():
    problem = make_problem(SHORT["dense"], "cpu")
    with backward_in_parts(3):
        built = params.backward_params(problem.grad_out, *problem.inputs, problem.grad_out, params.Band()).params
    assert built.over_keys.num_splits == built.over_queries.num_splits == 3


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", [*KERNEL_SIZES, (96, 96), (80, 40)], ids=str)
class TestSchedules:
    @over(SHORT)
    @pytest.mark.parametrize("schedule", SCHEDULES)
    def test_each_schedule(self, schedule, lengths, dtype, sizes):
        with backward_schedule(schedule):
            check_random_problem(lengths, "cuda", dtype=dtype, sizes=sizes, window=(140, 9), padding=(2, 3))

    @over(KINDS)
    def test_backward_in_parts(self, lengths, sizes):
        with backward_in_parts(3):
            check_random_problem(lengths, "cuda", sizes=sizes, causal=True, with_grad_lse=True)

    @pytest.mark.parametrize("lengths", [(50, 40), (200, 190), [(50, 40), (0, 9), (300, 200), (40, 0)] * 3], ids=str)
    def test_many_short_atoms_in_a_row(self, lengths, sizes):
        check_random_problem(lengths, "cuda", sizes=sizes, batch=8, heads=(100, 100), causal=True, with_grad_lse=True)


class TestScores:
    @over(KINDS)
    @pytest.mark.parametrize("scale", [0.5, 1e-4, 0.0, -0.1])
    def test_any_finite_scale(self, device, lengths, scale):
        check_random_problem(lengths, device, batch=1, heads=(2, 1), causal=True, scale=scale)

    @pytest.mark.parametrize("lengths", [(1, 4), (40, 4), (40, 1024), [(1, 4), (40, 256)]], ids=str)
    def test_very_negative_scores_give_the_mean_of_v(self, device, lengths):
        problem = make_problem(lengths, device, sizes=(128, 128))
        problem.q.fill_(32)
        problem.k.fill_(-32)
        results, expected = problem.run(), problem.to(torch.float64).expected()
        assert_close_to_float32(results.out, expected.out)
        assert_close_to_float32(results.dv, expected.dv)
        assert all(x.isfinite().all() for x in results)

    @pytest.mark.parametrize("lengths", [(1, 1), (40, 40), (40, 900), [(1, 1), (40, 40)]], ids=str)
    def test_huge_scores_cancel(self, device, lengths):
        problem = with_each(make_problem(lengths, device, causal=True), lambda x: x.fill_(133120), "qkv")
        results = problem.run()
        assert_same_bits(results.out, torch.full_like(results.out, 133120))
        assert all(x.isfinite().all() for x in results)

    def test_scores_beyond_the_range_of_fp16(self, device):
        problem = with_each(
            make_problem((40, 1), device, dtype=torch.float16, heads=(1, 1)), lambda x: x.fill_(200), "qk"
        )
        results = problem.run()
        assert_same_bits(results.out, problem.v.expand_as(results.out))
        assert all(x.isfinite().all() for x in results)

    @pytest.mark.parametrize("sizes", KERNEL_SIZES, ids=str)
    @pytest.mark.parametrize("left", [5, 40, 100])
    def test_a_jump_beside_rows_that_have_seen_no_key_yet(self, device, sizes, left):
        """Under a window, neighbouring rows meet their first keys in different tiles."""
        options = {"dtype": torch.float16, "heads": (1, 1), "sizes": sizes, "causal": True, "window": (left, 0)}
        problem = make_problem((400, 400), device, batch=132 if device.type == "cuda" else 1, **options)
        problem.q[..., 0], problem.k[..., 0] = sizes[0] ** 0.5, 0
        for start in range(len(problem.k)):
            problem.k[start, :, 7 * start % 400 :: 150, 0] = 14
        out, _ = problem.attend(*problem.inputs)
        assert_close_to_float32(out, problem.to(torch.float32).expected().out)

    @pytest.mark.parametrize("neighbour", [torch.nan, 3000])
    def test_a_jump_beside_another_sequences_extreme_rows(self, device, neighbour):
        heads = (132, 132) if device.type == "cuda" else (1, 1)
        problem = make_problem([(56, 600), (40, 40)], device, dtype=torch.float16, heads=heads)
        add_score_jumps(problem.q, problem.k, 14)
        expected, _ = problem.attend(*problem.inputs)
        assert expected.isfinite().all()
        problem.q[56:] = neighbour
        assert_same_bits(problem.attend(*problem.inputs)[0][:56], expected[:56])

    @pytest.mark.parametrize("jump", JUMPS)
    @pytest.mark.parametrize("lengths", [(3, 600), (70, 900)], ids=["narrow", "wide"])
    def test_scores_that_jump_in_a_later_tile(self, device, dtype, lengths, jump):
        # A GPU needs this many sequences to leave their keys unsplit.
        problem = make_problem(lengths, device, dtype=dtype, batch=132 if device.type == "cuda" else 1, heads=(1, 1))
        add_score_jumps(problem.q.movedim(2, 0), problem.k.movedim(2, 0), jump)
        results = problem.run()
        problem.check(results)
        assert_close_to_float32(results.out, problem.to(torch.float32).expected().out)


class TestViews:
    @over(KINDS)
    @pytest.mark.parametrize("view", [name for name in VIEWS if name != "contiguous"])
    def test_every_tensor(self, device, lengths, view):
        problem = make_problem(lengths, device, heads=(2, 1), sizes=(72, 72), causal=True, with_grad_lse=True)
        viewed = with_each(problem, VIEWS[view], (*TENSORS, "grad_lse"))
        out, lse = viewed.attend(*viewed.inputs)
        problem.check(Results(out, lse, *viewed.backward(VIEWS[view](out), VIEWS[view](lse))))

    @over(SHORT)
    @pytest.mark.parametrize("name", TENSORS)
    def test_one_misaligned_start_after_an_aligned_call(self, device, lengths, name):
        problem = make_problem(lengths, device)

        def shifted(by):
            return with_each(problem, lambda x: x.new_empty(x.numel() + by)[by:].view_as(x).copy_(x), [name])

        assert_same_bits(shifted(8).run(deterministic=True), shifted(1).run(deterministic=True))

    @over(KINDS)
    def test_slices_of_fused_projections(self, device, lengths):
        problem = make_problem(lengths, device, heads=(2, 2), causal=True)
        k, v = torch.cat([problem.k, problem.v], -1).chunk(2, -1)
        q = torch.cat([problem.q, *[problem.q * math.nan] * 2], 1)[:, :2]
        problem.check(replace(problem, q=q, k=k, v=v).run())

    @over(KINDS)
    @pytest.mark.parametrize("dim", [0, 1], ids=["first", "heads"])
    def test_expanded_k_and_v(self, device, lengths, dim):
        problem = make_problem(lengths, device, heads=(2, 2))
        # Packed keys that are all alike would leave nothing of dq to compare, so there only V is expanded.
        names = "v" if problem.offsets and dim == 0 else "kv"
        problem = with_each(problem, lambda x: x.narrow(dim, 0, 1).expand_as(x), names)
        problem.check(problem.run())

    @over(KINDS)
    @pytest.mark.parametrize("columns", [1, 64], ids=["summed-loss", "one-row"])
    def test_expanded_grad_out(self, device, lengths, columns):
        problem = make_problem(lengths, device, heads=(2, 1))
        problem = with_each(problem, lambda x: x.flatten()[:columns].expand_as(x), ["grad_out"])
        problem.check(problem.run())

    def test_odd_strides_on_dimensions_of_size_one(self, device):
        problem = make_problem((70, 100), device, batch=1, heads=(1, 1))
        problem.check(with_each(problem, lambda x: x.as_strided(x.shape, (3, 1, 64, 1))).run())

    @over(KINDS | {"dense-split": (300, 4000)})
    @pytest.mark.parametrize("swapped", ["qkv", "q", "v"])
    def test_results_follow_the_layouts_of_their_inputs(self, device, lengths, swapped):
        problem = make_problem(lengths, device, batch=1, heads=(2, 2))
        problem = with_each(problem, lambda x: x.transpose(-3, -2).contiguous().transpose(-3, -2), swapped)
        out, lse, *gradients = problem.run()
        assert [x.stride() for x in (out, *gradients)] == [x.stride() for x in (problem.q, *problem.inputs)]
        assert lse.is_contiguous()

    @over(SHORT)
    def test_inputs_are_left_alone(self, device, lengths):
        problem = make_problem(lengths, device, with_grad_lse=True)
        out, lse = problem.attend(*problem.inputs)
        inputs = [*problem.inputs, problem.grad_out, problem.grad_lse, out, lse, *problem.offsets.values()]
        copies = [x.clone() for x in inputs]
        problem.backward(out, lse)
        assert_same_bits(inputs, copies)

    @pytest.mark.cuda
    @over(KINDS)
    @pytest.mark.parametrize("view", ["heads-outermost", "sliced"])
    def test_aligned_views_are_not_copied(self, lengths, view):
        def bytes_allocated(problem):
            before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
            problem.differentiate()
            return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before

        problem = make_problem(lengths, "cuda")
        assert bytes_allocated(with_each(problem, VIEWS[view])) == bytes_allocated(problem)

    @pytest.mark.cuda
    @pytest.mark.parametrize("lengths", [(900, 900), [(70, 70), (130, 130)], [(800, 800), (900, 900)]], ids=str)
    def test_row_offsets_beyond_32_bits(self, lengths):
        problem = make_problem(lengths, "cuda", batch=1, heads=(1, 1))
        rows = problem.q.numel() // 64
        row_stride = (2**32 // (rows - 2) // 1024 + 1) * 1024
        if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 3 * rows * row_stride:
            pytest.skip("needs about 13 GB of free GPU memory")
        columns = iter(problem.q.new_empty(rows, row_stride)[:, :256].chunk(4, 1))
        problem.check(with_each(problem, lambda x: next(columns).view(x.shape).copy_(x)).run())


@pytest.mark.cuda
class TestDeterminism:
    """The shapes give each row of dq many tiles of keys, which a fused pass would add up in any order."""

    @staticmethod
    def assert_repeats(run):
        first = run()
        for _ in range(4):
            assert all(map(torch.equal, run(), first))

    @pytest.mark.parametrize("size", range(8, 257, 8))
    def test_every_head_size(self, size):
        problem = make_problem((1000, 2000), "cuda", heads=(8, 2), sizes=(size, size), causal=True)
        self.assert_repeats(lambda: problem.run(deterministic=True))

    @pytest.mark.parametrize("sizes", KERNEL_SIZES, ids=str)
    @pytest.mark.parametrize("lengths", [(100, 5000), [(1500, 1500), (0, 9), (700, 3000)]], ids=["split", "packed"])
    def test_windows_and_groups(self, lengths, sizes):
        problem = make_problem(lengths, "cuda", heads=(6, 2), sizes=sizes, window=(1400, 30))
        self.assert_repeats(lambda: problem.run(deterministic=True))

    @over(LONG)
    def test_torchs_switch_turns_it_on(self, lengths):
        problem = make_problem(lengths, "cuda", heads=(8, 2))
        problem.run()
        expected = problem.run(deterministic=True)
        torch.use_deterministic_algorithms(True)
        try:
            assert_same_bits(problem.differentiate(), expected)
        finally:
            torch.use_deterministic_algorithms(False)


class TestAutograd:
    @over(KINDS)
    @pytest.mark.parametrize("with_grad_out", [True, False], ids=["both", "lse-alone"])
    def test_lse_is_differentiable(self, device, lengths, with_grad_out):
        problem = make_problem(lengths, device, heads=(2, 1), causal=True, with_grad_lse=True)
        if with_grad_out:
            return problem.check(problem.run())
        leaves = [x.requires_grad_() for x in problem.inputs]
        out, lse = problem.attend(*leaves)
        results = Results(out.detach(), lse.detach(), *torch.autograd.grad(lse, leaves, problem.grad_lse))
        replace(with_each(problem, torch.Tensor.detach), grad_out=torch.zeros_like(out)).check(results)

    @pytest.mark.parametrize("lengths", [(4, 5), [(2, 3), (3, 2)]], ids=["dense", "packed"])
    def test_against_finite_differences(self, lengths):
        problem = make_problem(lengths, "cpu", dtype=torch.float64, batch=1, sizes=(8, 8), window=(1, 1))
        assert torch.autograd.gradcheck(problem.attend, [x.requires_grad_() for x in problem.inputs], fast_mode=True)

    @over(SHORT)
    @pytest.mark.parametrize("precision", [torch.float32, torch.float64], ids=["fp32", "fp64"])
    def test_torch_backend_takes_wide_floats_on_any_device(self, device, lengths, precision):
        problem = make_problem(lengths, device, dtype=precision, causal=True)
        problem.check(problem.run(backend="torch"))

    @pytest.mark.parametrize("index", range(3), ids=list("qkv"))
    def test_one_input_that_requires_grad(self, device, index):
        problem = make_problem((40, 50), device)
        expected = problem.run(deterministic=True)
        leaf = problem.inputs[index].requires_grad_()
        problem.attend(*problem.inputs, deterministic=True)[0].backward(problem.grad_out)
        assert_same_bits(leaf.grad, expected[2 + index])

    def test_input_changed_before_backward_is_refused(self, device):
        problem = make_problem((40, 50), device)
        out, _ = problem.attend(problem.q.requires_grad_(), problem.k, problem.v)
        problem.k.zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.backward(problem.grad_out)

    def test_second_derivative_is_refused(self, device):
        problem = make_problem((40, 50), device)
        out, _ = problem.attend(problem.q.requires_grad_(), problem.k, problem.v)
        (dq,) = torch.autograd.grad(out.square().sum(), problem.q, create_graph=True)
        with pytest.raises(RuntimeError, match="differentiate twice"):
            dq.sum().backward()

    @over(SHORT)
    def test_inference_mode(self, device, lengths):
        problem = make_problem(lengths, device)
        with torch.inference_mode():
            outputs = problem.attend(*(x.clone() for x in problem.inputs))
        assert_same_bits(outputs, problem.run()[:2])

    @over(SHORT)
    def test_autocast(self, device, dtype, lengths):
        problem = make_problem(lengths, device, dtype=dtype, causal=True)
        with torch.autocast(device.type, dtype):
            results = with_each(problem, torch.Tensor.float, "qk").run(deterministic=True)
        expected = problem.run(deterministic=True)
        assert_same_bits(results, expected._replace(dq=expected.dq.float(), dk=expected.dk.float()))

    @over(SHORT)
    @pytest.mark.parametrize("style", ["reentrant", "plain", "selective"])
    def test_checkpointing(self, device, lengths, style):
        problem = make_problem(lengths, device, causal=True)
        saved = []

        def save_attention(context, op, *_, **__):
            if op is not torch.ops.atomattn.attention.default:
                return CheckpointPolicy.PREFER_RECOMPUTE
            saved.append(op)
            return CheckpointPolicy.MUST_SAVE

        options = {"use_reentrant": style == "reentrant"}
        if style == "selective":
            options["context_fn"] = lambda: create_selective_checkpoint_contexts(save_attention)
        leaves = [x.clone().requires_grad_() for x in problem.inputs]
        out, lse = checkpoint(lambda *inputs: problem.attend(*inputs, deterministic=True), *leaves, **options)
        out.backward(problem.grad_out)
        assert_same_bits(Results(out, lse, *(x.grad for x in leaves)), problem.run(deterministic=True))
        assert bool(saved) == (style == "selective")


def test_dual_tensors_are_refused(device):
    problem = make_problem((9, 9), device)
    with torch.autograd.forward_ad.dual_level():
        out, lse = problem.attend(*problem.inputs)
        dual_q, dual_out = (torch.autograd.forward_ad.make_dual(x, x) for x in (problem.q, out))
        with pytest.raises(ValueError, match="forward-mode"):
            attention(dual_q, problem.k, problem.v)
        with pytest.raises(ValueError, match="forward-mode"):
            merge_states([dual_out, out], [lse, lse])


def test_backward_alone_ignores_autocast():
    problem = make_problem((9, 9), "cpu", dtype=torch.float32)
    expected = problem.backward(None, None)
    with torch.autocast("cpu"):
        assert_same_bits(problem.backward(None, None), expected)
