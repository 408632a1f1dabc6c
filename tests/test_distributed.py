"""DTensors and torch's context parallelism, on two real processes that talk through gloo."""

import datetime
import itertools
import os
from unittest import mock

import pytest
import torch
from launches import counted_launches
from problems import Results, make_problem
from torch import distributed
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.nn import functional

import atomattn
from atomattn.integrations.torch import register

RANKS = 2


def check_dense(mesh):
    """Sizes are odd, so that the shards are uneven. With three KV heads, the ranks cannot share the heads."""
    placements = [Shard(0), Shard(1), Shard(2), Shard(3), Replicate()]
    for placement, heads in [*itertools.product(placements, [(4, 2)]), (Shard(1), (4, 1)), (Shard(1), (6, 3))]:
        mask, slopes, sinks = torch.rand(3, 1, 11, 19) < 0.8, torch.rand(heads[0]), torch.randn(heads[0])
        options = {"causal": True, "window": (6, 0), "mask": mask, "alibi_slopes": slopes}
        problem = make_problem(
            (11, 19), "cpu", dtype=torch.float64, batch=3, heads=heads, with_grad_lse=True, **options
        )
        check_sharded(problem, mesh, placement, sinks.double())


def check_packed(mesh):
    for placement in (Shard(0), Shard(1)):
        problem = make_problem([(3, 9), (8, 8)], "cpu", dtype=torch.float64, with_grad_lse=True, causal=True)
        check_sharded(problem, mesh, placement, torch.randn(4, dtype=torch.float64))


def check_sharded(problem, mesh, placement, sinks):
    """Results, and gradients by both routes, equal those of one process."""
    wholes = [x.requires_grad_() for x in (*problem.inputs, sinks)]
    expected = problem.reference(*wholes[:3], sinks=sinks)
    expected_gradients = torch.autograd.grad(expected, wholes, (problem.grad_out, problem.grad_lse))

    leaves = [distribute_tensor(x, mesh, [placement]) for x in problem.inputs] + [distribute_tensor(sinks, mesh)]
    with counted_launches() as counts:
        out, lse = problem.attend(*leaves[:3], sinks=leaves[3])
        results = out.full_tensor(), lse.full_tensor()
        gradients = torch.autograd.grad(results, leaves, (problem.grad_out, problem.grad_lse))
    assert counts == {"forward": 1, "backward": 1}
    assert out.placements == (placement,)
    torch.testing.assert_close(results, expected)
    torch.testing.assert_close([x.full_tensor() for x in gradients], expected_gradients)

    with torch.no_grad():
        options = {"grad_lse": problem.grad_lse, "sinks": sinks} | problem.offsets | problem.options
        gradients = atomattn.attention_backward(problem.grad_out, *leaves[:3], out, lse, **options)
        torch.testing.assert_close([x.full_tensor() for x in gradients], expected_gradients[:3])
        merged, merged_lse = atomattn.merge_states([out, 3 * out], [lse, lse])
        torch.testing.assert_close(merged.full_tensor(), 2 * expected[0])
        torch.testing.assert_close(merged_lse.full_tensor(), expected[1] + torch.tensor(2.0).double().log())


def check_work_is_divided(mesh):
    q = torch.randn(2, 4, 8, 16)
    for dim in range(3):
        sharded = distribute_tensor(q, mesh, [Shard(dim)])
        with mock.patch.object(atomattn.training_ops, "attend", wraps=atomattn.training_ops.attend) as attend:
            atomattn.attention(sharded, sharded, sharded, causal=True)
        assert attend.call_args.args[0].numel() == q.numel() // RANKS


def check_dropout(mesh):
    """Equal shards drop different weights, and replicas the same ones, though the ranks' generators differ."""
    q = torch.randn(1, 2, 16, 16).repeat(2, 1, 1, 1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(distributed.get_rank())
        for placement in (Shard(0), Replicate()):
            sharded = distribute_tensor(q, mesh, [placement])
            local = atomattn.attention(sharded, sharded, sharded, dropout_p=0.5).to_local().contiguous()
            parts = [torch.empty_like(local) for _ in range(RANKS)]
            distributed.all_gather(parts, local)
            assert torch.equal(*parts) == placement.is_replicate()


def check_context_parallel(mesh):
    problem = make_problem((32, 32), "cpu", dtype=torch.float32, heads=(2, 2), causal=True)
    buffers = [x.clone() for x in (*problem.inputs, problem.grad_out)]
    with (
        register("cpu"),
        counted_launches() as counts,
        context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 4),
    ):
        leaves = [x.detach().requires_grad_() for x in buffers[:3]]
        out = functional.scaled_dot_product_attention(*leaves, is_causal=True)
        gradients = torch.autograd.grad(out, leaves, buffers[3])
    assert counts == {"forward": RANKS, "backward": RANKS}
    expected = problem.expected()
    results = context_parallel_unshard(mesh, [out, *gradients], [2] * 4)
    torch.testing.assert_close(results, [expected.out, *expected[2:]])


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", f"file://{store}", timeout, world_size=RANKS, rank=rank)
    mesh = init_device_mesh("cpu", (RANKS,))
    for check in (check_dense, check_packed, check_work_is_divided, check_dropout, check_context_parallel):
        check(mesh)
    distributed.destroy_process_group()
    # DTensors keep gloo's threads alive, and one that frees a tensor while Python shuts down aborts the process.
    os._exit(0)


def test_two_processes(tmp_path):
    """One test, since starting the processes takes longer than all the checks."""
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=RANKS)


@pytest.mark.parametrize("ranks", [2, 4])
def test_steps_of_the_ring(device, ranks):
    """What each rank of torch's balanced ring computes, in one process. A rank holds an early and a late chunk."""
    aten, half = torch.ops.aten, 160 if device.type == "cuda" else 8
    length = 2 * ranks * half
    problem = make_problem((length, length), device, heads=(2, 2), sizes=(128, 128), causal=True)
    chunks = torch.arange(length, device=device).view(-1, half)
    held = [torch.cat([chunks[rank], chunks[-1 - rank]]) for rank in range(ranks)]
    out, lse = torch.empty_like(problem.q), problem.q.new_empty(problem.q.shape[:3], dtype=torch.float32)
    dq, dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in problem.inputs)

    with register(device.type), counted_launches() as counts:
        for rank, tokens in enumerate(held):
            q, grad_out = problem.q[:, :, tokens], problem.grad_out[:, :, tokens]
            steps, outs, lses = [], [], []
            for source, keys in enumerate(held):
                rows, seen = slice(half if source > rank else 0, None), slice(half if source < rank else None)
                k, v = (x[:, :, keys][:, :, seen] for x in (problem.k, problem.v))
                part, part_lse, *_, seed, offset, _ = aten._scaled_dot_product_flash_attention(
                    q[:, :, rows], k, v, 0.0, source == rank
                )
                steps.append((rows, keys[seen], k, v, source == rank))
                outs.append(functional.pad(part, (0, 0, rows.start, 0)))
                lses.append(functional.pad(part_lse, (rows.start, 0), value=-torch.inf))
            out[:, :, tokens], lse[:, :, tokens] = merged = atomattn.merge_states(outs, lses)

            for rows, keys, k, v, causal in steps:
                step_grad, step_q, step_out, step_lse = (x[:, :, rows] for x in (grad_out, q, *merged))
                gradients = aten._scaled_dot_product_flash_attention_backward(
                    step_grad, step_q, k, v, step_out, step_lse, None, None, 0, 0, 0.0, causal, seed, offset
                )
                for total, places, gradient in zip((dq, dk, dv), (tokens[rows], keys, keys), gradients, strict=True):
                    total[:, :, places] += gradient
    assert counts == {"forward": ranks**2, "backward": ranks**2}
    problem.check(Results(out, lse, *(x.bfloat16() for x in (dq, dk, dv))))
