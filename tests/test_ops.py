"""Every entry point is a registered op, and compiles to one graph that serves all lengths."""

import pytest
import torch
from accuracy import assert_same_bits
from batches import make_batch
from launches import watched_launches
from problems import make_problem
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import atomattn
from atomattn.compat import bhsd

# Each entry point has a function that takes a device and a size. It returns a call, and the arguments for that size.
# A call returns all that it computes or writes. Sizes that are equal by chance would be tied together in the graph.


def leaves(*tensors):
    return [x.requires_grad_() for x in tensors]


def dense(device, n):
    def call(q, k, v):
        offset = k.shape[2] - 9
        return atomattn.attention(q, k, v, causal_offset=offset, window=(20, 3), deterministic=True, return_lse=True)

    problem = make_problem((n, n + 30), device, batch=n // 12, heads=(6, 2), sizes=(64, 32))
    return call, leaves(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in problem.inputs))


def with_variants(device, n):
    def call(q, k, v, bias, sinks, slopes, mask, seed):
        options = {
            "softcap": 3.0,
            "alibi_slopes": slopes,
            "dropout_p": 0.1,
            "dropout_seed": seed,
            "deterministic": True,
        }
        out = atomattn.attention(q, k, v, mask=bias, sinks=sinks, **options)
        return (atomattn.attention(out, k, v, mask=atomattn.pack_mask(mask), deterministic=True),)

    problem = make_problem((n, n + 30), device, batch=3, sizes=(128, 128))
    bias, sinks, slopes = (torch.rand(shape, device=device) for shape in [(n, n + 30), 4, 4])
    return call, [*leaves(*problem.inputs, bias, sinks), slopes, bias < 0.7, torch.tensor([n], device=device)]


def sequences(n):
    return [(n, n + 30), *[(1, 20)] * (n // 4)]


def packed(device, n):
    def call(*tensors):
        return atomattn.varlen_attention(*tensors, causal=True, scale=0.2, deterministic=True, return_lse=True)

    problem = make_problem(sequences(n), device)
    return call, [*leaves(*problem.inputs), *problem.offsets.values()]


def backward(device, n):
    def call(grad_lse, *tensors):
        return atomattn.attention_backward(*tensors, grad_lse=grad_lse, causal=True, deterministic=True)

    problem = make_problem((n, n + 30), device, batch=3, with_grad_lse=True, causal=True)
    return call, [problem.grad_lse, problem.grad_out, *leaves(*problem.inputs), *problem.attend(*problem.inputs)]


def paged(device, n):
    def call(plan, out, q, k_cache, v_cache, *metadata):
        plan.update(*metadata)
        atomattn.paged_attention(q, k_cache, v_cache, plan, out=out, scale=0.2, softcap=9.0, sinks=q[0, :, 0])
        return out, *atomattn.paged_attention(q, k_cache, v_cache, plan, return_lse=True)

    plan = make_batch([(1, 1)] * 30, device, columns=50).plan(max_tokens=200)
    batch = make_batch(sequences(n), device)
    return call, [plan, torch.zeros_like(batch.q), *leaves(batch.q), *batch.tensors[1:], *batch.metadata]


def by_atoms(device, n):
    def call(out, q, k, v, atoms, _table):
        atomattn.flash_attn_by_atoms(out, q, k, v, atoms, 0.1, True)
        return (out,)

    batch = make_batch(sequences(n), device)
    atoms = atomattn.build_atoms(*zip(*sequences(n), strict=True), batch.block_table, page_size=16)
    q = batch.q.flatten(1).clone()
    return call, [torch.zeros_like(q), q, *batch.tensors[1:], atoms, batch.block_table]


def append(device, n):
    def call(k, v, k_cache, v_cache, slots):
        atomattn.append_kv(k, v, k_cache, v_cache, slots)
        return k_cache, v_cache

    k, v, *caches = (torch.randn(*shape, 2, 64, device=device).half() for shape in [(n,), (n,), (9, 16), (9, 16)])
    return call, [*leaves(k), v, *caches, torch.randperm(9 * 16, device=device)[:n].clone()]


def append_converted(device, n):
    def call(fused, k_cache, v_cache, slots, cos, scale):
        q, k, v = fused.split([4, 2, 2], 1)
        rotary = {"q": q, "cos": cos, "sin": 1 - cos, "positions": slots}
        atomattn.append_kv(k, v, k_cache, v_cache, slots, k_scale=scale, v_scale=0.5, **rotary)
        return fused, k_cache.float(), v_cache.float()

    *_, k_cache, v_cache, slots = append(device, n)[1]
    fused, cos, scale = (torch.rand(shape, device=device) for shape in [(n, 8, 64), (144, 24), 2])
    return call, [fused.half(), *(x.to(torch.float8_e4m3fn) for x in (k_cache, v_cache)), slots, cos, scale]


def merge(device, n):
    outs, lses = ([torch.randn(shape, device=device) for _ in range(3)] for shape in [(n, 4, 64), (4, n)])
    return atomattn.merge_states, [leaves(*(x.bfloat16() for x in outs)), leaves(*lses)]


def merge_in_place(device, n):
    def call(outs, lses):
        running = outs[0].clone()
        return running, atomattn.merge_states([running, *outs[1:]], lses, out=running)[1]

    return call, merge(device, n)[1]


def plain_interface(device, n):
    def call(q, k, v, grad_out):
        out, sums, tops = bhsd.flash_attention_fwd(q, k, v)
        return bhsd.flash_attention(q, k, v), sums, tops, *bhsd.flash_attention_bwd(q, k, v, out, grad_out, sums, tops)

    problem = make_problem((n, n), device, batch=3)
    return call, [*problem.inputs, problem.grad_out]


OPS = {
    dense: {"attention"},
    packed: {"attention"},
    backward: {"attention_backward"},
    paged: {"update_plan", "paged_attention"},
    by_atoms: {"flash_attn_by_atoms"},
    append: {"append_kv"},
    merge: {"merge_states"},
}
CHECKS_THAT_NEED_THE_DEVICE = ("test_schema", "test_autograd_registration", "test_faketensor")


class Recorder(TorchDispatchMode):
    """Keeps the first call of each of atomattn's ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "atomattn":
            self.calls.setdefault(op, args)
        return op(*args, **kwargs or {})


def results_and_gradients(call, arguments):
    results = call(*arguments)
    inputs, outputs = (
        [x for x in tree_leaves(xs) if getattr(x, "requires_grad", False)] for xs in (arguments, results)
    )
    gradients = torch.autograd.grad(outputs, inputs, [torch.ones_like(x) for x in outputs]) if outputs else ()
    return results, gradients, [x.requires_grad for x in results]


def assert_one_graph_matches_eager(entry, device, backend, sizes):
    torch.compiler.reset()
    compiled = None
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n in sizes:
            torch.manual_seed(n)
            call, arguments = entry(device, n)
            compiled = compiled or torch.compile(call, fullgraph=True, dynamic=True, backend=backend)
            actual = results_and_gradients(compiled, arguments)
            torch.manual_seed(n)
            assert_same_bits(actual, results_and_gradients(*entry(device, n)))


@pytest.mark.parametrize("entry", OPS)
def test_opcheck(device, entry):
    call, arguments = entry(device, 37)
    with Recorder() as recorder:
        call(*arguments)
    assert {op.name() for op in recorder.calls} == {f"atomattn::{name}" for name in OPS[entry]}
    for op, args in recorder.calls.items():
        torch.library.opcheck(op, args, **({} if device.type == "cpu" else {"test_utils": CHECKS_THAT_NEED_THE_DEVICE}))


@pytest.mark.parametrize("entry", [*OPS, with_variants, append_converted, merge_in_place, plain_interface])
def test_one_graph_serves_all_lengths(device, entry):
    assert_one_graph_matches_eager(entry, device, "aot_eager", [37, 61, 90])


@pytest.mark.parametrize("entry", [dense, paged])
def test_inductor(device, entry):
    """Inductor trusts the strides that an op's fake gives, and writes in place where it can."""
    assert_one_graph_matches_eager(entry, device, "inductor", [37, 61])


def test_autocast_inside_a_graph(device):
    problem = make_problem((40, 50), device)
    attend = torch.compile(atomattn.attention, fullgraph=True, backend="aot_eager")
    with torch.autocast(device.type, torch.bfloat16):
        assert_same_bits(attend(*(x.float() for x in problem.inputs)), problem.run().out)


@pytest.mark.parametrize("wrapped", ["k", "v", "mask", "sinks", "grad_out"])
def test_a_collectives_result_beside_a_plain_q(device, wrapped):
    """Such a tensor has a plain one's layout but a null address, so a kernel must get what it wraps."""
    tensors = {name: torch.randn(1, 2, 9, 64, device=device).bfloat16() for name in ("q", "k", "v", "grad_out")}
    tensors |= {"mask": torch.randn(9, 9, device=device), "sinks": torch.randn(2, device=device)}

    def run(q, grad_out, **others):
        q = q.clone().requires_grad_()
        out = atomattn.attention(q, **others, deterministic=True)
        return out, *torch.autograd.grad(out, q, grad_out)

    def assert_in_memory(_, arguments):
        assert all(x.data_ptr() for x in tree_leaves(arguments) if isinstance(x, torch.Tensor))

    with watched_launches(assert_in_memory):
        assert_same_bits(run(**tensors | {wrapped: AsyncCollectiveTensor(tensors[wrapped])}), run(**tensors))


def test_a_collectives_result_among_the_parts_of_a_merge(device):
    outs, lses = torch.randn(2, 5, 2, 64, device=device), torch.randn(2, 2, 5, device=device)
    merged = atomattn.merge_states([outs[0], AsyncCollectiveTensor(outs[1])], [lses[0], AsyncCollectiveTensor(lses[1])])
    assert_same_bits(merged, atomattn.merge_states(outs.unbind(), lses.unbind()))


@pytest.mark.parametrize("entry", [paged, by_atoms, append, append_converted])
@torch.no_grad()
def test_a_collectives_result_anywhere_in_a_serving_call(device, entry):
    def run(wrapped):
        torch.manual_seed(0)
        call, arguments = entry(device, 37)
        arguments = [
            AsyncCollectiveTensor(x.detach()) if index == wrapped and isinstance(x, torch.Tensor) else x
            for index, x in enumerate(arguments)
        ]
        return [x.clone() for x in call(*arguments)], len(arguments)

    expected, count = run(None)
    for index in range(count):
        assert_same_bits(run(index)[0], expected)
