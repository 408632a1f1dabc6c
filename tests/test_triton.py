"""The Triton backend. Without a GPU, the small cases run in Triton's interpreter."""

import importlib
import math
import os
import pkgutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from accuracy import assert_accurate, assert_same_bits
from batches import make_batch, random_spans, random_trees, share_pages, shared_batch
from conftest import DEVICES
from plans import atoms_of
from problems import KINDS, make_problem
from variants import gradients_of
from views import VIEWS

import atomattn
from atomattn.backends.triton import kernels

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")  # from the interpreter, on padding

# Small blocks give small problems several tiles.
SMALL = "triton:rows=16,keys=16"
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])


@pytest.fixture(autouse=True)
def split_early(monkeypatch):
    """Lets float32 forward split small problems into pieces too, unless they have very few rows or keys."""
    monkeypatch.setattr("atomattn.backends.triton.forward._LEAST_SPLIT_LINES", 32)
    monkeypatch.setattr("atomattn.backends.triton.forward._LEAST_SPLIT_PRODUCTS", 0)


@pytest.fixture(params=DEVICES[-1:])
def device(request, monkeypatch):
    if request.param == "cpu":
        from triton.runtime import interpreter

        patch_tensors = interpreter._patch_lang_tensor

        def patch_index_too(tensor, scope):
            """The interpreter's scalars are arrays of one element, which NumPy 2.4 no longer takes for ints."""
            patch_tensors(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)
    return torch.device(request.param)


def small_problem(lengths, device, **options):
    defaults = {"dtype": torch.float32, "batch": 1, "heads": (2, 1), "sizes": (16, 16)}
    return make_problem(lengths, device, **defaults | options)


def small_batch(requests, device, **options):
    return make_batch(requests, device, **{"dtype": torch.float32, "heads": (2, 1), "head_dim": 16} | options)


def all_variants(device, heads):
    return {
        "softcap": 1.5,
        "alibi_slopes": torch.rand(heads, device=device) / 8,
        "sinks": torch.randn(heads, device=device),
        "dropout_p": 0.25,
        "dropout_seed": torch.tensor([-(3**39)], device=device),
    }


def check(problem, backend="triton"):
    problem.check(problem.run(backend=backend))


class TestSmall:
    @pytest.mark.parametrize(
        "band",
        [{"causal": True}, {"window": (5, 3), "causal_offset": -6}, {"chunk": 7}],
        ids=["causal", "window", "chunk"],
    )
    def test_bands(self, device, band):
        check(small_problem((19, 35), device, with_grad_lse=True, **band), SMALL)

    def test_heads_larger_than_the_blocks(self, device):
        problem = small_problem((5, 9), device, dtype=torch.float16, batch=2, heads=(4, 2), sizes=(21, 17))
        check(problem, f"{SMALL},depth=16,columns=16")

    def test_wide_float32_gradients_are_summed_in_place(self, device):
        problem = small_problem((9, 35), device, sizes=(264, 20), window=(9, 0), **all_variants(device, 2))
        check(problem, SMALL)

    @pytest.mark.parametrize("kind", ["bool", "float"])
    def test_masks_with_every_variant(self, device, kind):
        hidden = torch.rand(2, 9, 20, device=device) < 0.3
        hidden[:, 4] = True
        mask = ~hidden if kind == "bool" else torch.randn(hidden.shape, device=device).masked_fill(hidden, -math.inf)
        check(small_problem((9, 20), device, mask=mask, **all_variants(device, 2)), SMALL)

    @pytest.mark.parametrize("shape", [(2, 1, 5, 35), (2, 1, 35), (5, 1)], ids=str)
    def test_gradient_of_a_mask(self, device, shape):
        problem = small_problem((5, 35), device, batch=2, mask=torch.randn(shape, device=device), with_grad_lse=True)
        assert_accurate(*(x.flatten(1) for x in gradients_of("mask", problem, backend="triton")))

    def test_packed_with_spans_and_padding(self, device):
        spans = torch.zeros(25, 2, dtype=torch.int64, device=device)
        spans[15:22] = torch.tensor([12, 19])
        options = {"padding": (2, 2), "causal": True, "spans": spans, **all_variants(device, 2)}
        check(small_problem([(1, 18), (0, 0), (20, 20)], device, **options), SMALL)

    @pytest.mark.parametrize("lengths", [(1, 530), [(1, 530)]], ids=["dense", "packed"])
    def test_long_keys_are_split(self, device, lengths):
        problem = small_problem(lengths, device, padding=(1, 0), sinks=torch.randn(2, device=device))
        check(problem, "triton:keys=128,rows=16")

    @pytest.mark.parametrize("lengths", [(260, 9), [(260, 9)]], ids=["dense", "packed"])
    def test_long_queries_are_split_in_backward(self, device, lengths):
        check(small_problem(lengths, device, padding=(1, 1)), "triton:rows=128,keys=16")

    def test_float32_keeps_its_range(self, device):
        problem = small_problem((19, 35), device, causal=True)
        problem.q *= 2.0**70
        problem.k /= 2.0**70
        for x in (problem.v, problem.grad_out):
            x *= 10 ** torch.empty_like(x[..., :1]).uniform_(-7, 7)
        results = problem.run(backend=SMALL)
        for result, plain, exact in zip(results, problem.expected(), problem.to(torch.float64).expected(), strict=True):
            assert_accurate(result, plain, exact)

    def test_any_strides(self, device):
        problem = small_problem((5, 9), device)
        q, k, v = (VIEWS[name](x) for name, x in zip(list(VIEWS)[3:], problem.inputs, strict=True))
        check(replace(problem, q=q, k=k, v=v, grad_out=problem.grad_out[..., :1].expand(-1, -1, -1, 16)))


class TestPaged:
    def check(self, batch, backend="triton:keys=128", **scoring):
        plan = batch.plan(backend=backend)
        batch.check(*batch.attend(plan, **scoring), **scoring)
        return atoms_of(plan)

    def test_mixed_batch_with_every_variant(self, device):
        requests = [(1, 5000), (0, 0), (17, 40), (1, -1), (3, 9)]
        batch = small_batch(requests, device, tokens=24, page_size=7, spans=random_spans(requests, device))
        scoring = {name: x for name, x in all_variants(device, 2).items() if "dropout" not in name}
        atoms = self.check(batch, "triton:keys=512" if device.type == "cpu" else "triton", **scoring)
        assert {(atom.is_narrow, atom.num_parts > 1) for atom in atoms} >= {(True, True), (False, False)}

    def test_trees_that_share_a_prompt(self, device):
        requests = [(2, 20_000), *[(2, 16_400)] * (4 if device.type == "cpu" else 40)]
        batch = small_batch(requests, device, tree_mask=random_trees(requests, 2, device))
        share_pages(batch.block_table, [[("prompt", 1024)]] * len(requests))
        atoms = self.check(batch, "triton:keys=512,rows=16" if device.type == "cpu" else "triton")
        assert any(atom.is_shared for atom in atoms) and any(atom.is_narrow and atom.num_parts > 1 for atom in atoms)

    @pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=["e4m3", "e5m2"])
    def test_fp8_cache(self, device, fp8):
        batch = small_batch([(1, 70), (20, 20)], device, dtype=torch.float16, heads=(4, 2), window=(30, 0))
        batch = replace(batch, k_cache=batch.k_cache.to(fp8), v_cache=batch.v_cache.to(fp8))
        self.check(batch, k_scale=torch.tensor([0.5, 2.0], device=device), v_scale=3.0)

    def test_out_may_be_q(self, device):
        batch = small_batch([(2, 9)], device, head_dim=32)
        out, plan = batch.q.clone(), batch.plan(backend="triton:columns=16")
        batch.check(atomattn.paged_attention(out, batch.k_cache, batch.v_cache, plan, out=out))

    @pytest.mark.cuda
    @pytest.mark.parametrize(
        ("dtype", "size"), [(torch.float32, 128), (torch.bfloat16, 512), (torch.float16, 100)], ids=str
    )
    def test_it_serves_a_default_plan(self, dtype, size):
        batch = shared_batch(torch.device("cuda"), prefills=(40, 300), dtype=dtype, head_dim=size)
        assert any(atom.is_shared for atom in self.check(batch, None))

    @pytest.mark.cuda
    def test_deepspeeds_atoms(self):
        batch = make_batch([(1, 200), (150, 400)], "cuda", dtype=torch.float32)
        atoms, out = atomattn.build_atoms([1, 150], [200, 400], batch.block_table, page_size=16), batch.q.clone()
        atomattn.flash_attn_by_atoms(out, *batch.tensors, atoms, 128**-0.5, True)
        batch.check(out)


@pytest.mark.cuda
class TestOnCuda:
    @DTYPES
    @pytest.mark.parametrize(
        "sizes", [(1, 3), (64, 64), (72, 128), (192, 128), (256, 256), (300, 40), (512, 512)], ids=str
    )
    def test_head_sizes(self, dtype, sizes):
        check(make_problem((150, 203), "cuda", dtype=dtype, sizes=sizes, causal=True))

    @pytest.mark.parametrize("size", [64, 128, 512])
    def test_float32_over_few_keys(self, size):
        mask = torch.randn(2, 1, 160, 16, device="cuda")
        check(make_problem((160, 16), "cuda", dtype=torch.float32, sizes=(size, size), mask=mask))

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
    @pytest.mark.parametrize("lengths", KINDS.values(), ids=KINDS)
    def test_variants(self, dtype, lengths):
        options = {"window": (300, 20), "chunk": 500, "with_grad_lse": True, **all_variants("cuda", 4)}
        check(make_problem(lengths, "cuda", dtype=dtype, padding=(3, 5), **options))

    @pytest.mark.parametrize("size", [64, 128, 256, 512])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
    def test_a_float_mask_fits_in_shared_memory(self, dtype, size):
        mask = torch.randn(2, 1, 160, 208, device="cuda")
        check(make_problem((160, 208), "cuda", dtype=dtype, sizes=(size, size), mask=mask))

    @pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 128), (torch.bfloat16, 512)], ids=["fp32", "512"])
    def test_it_serves_by_default_and_repeats_its_bits(self, dtype, size):
        problem = make_problem((1, 5000), "cuda", dtype=dtype, sizes=(size, size))
        results = problem.run()
        problem.check(results)
        assert_same_bits(results, problem.run(backend="triton"))

    def test_more_heads_than_a_grid_dimension_holds(self):
        check(make_problem((4, 4), "cuda", dtype=torch.float32, batch=66_000, heads=(1, 1)))

    def test_graph_replay_sees_new_inputs(self):
        problem = make_problem(KINDS["packed"], "cuda", dtype=torch.float32, causal=True)
        problem.differentiate()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = problem.differentiate()
        problem.q.normal_()
        graph.replay()
        problem.check(results)


def test_the_kernels_compile_and_fit_the_smallest_gpu():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_triton.py")
    output = subprocess.run([sys.executable, script], stdout=subprocess.PIPE, env=environment, check=True).stdout
    assert 0 < max(map(int, output.split())) <= 99 * 1024


def test_no_kernel_reads_a_global_constant():
    """With one, Triton's cache key would depend on the order of a process's calls."""
    from triton.language import constexpr

    for found in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
        assert constexpr not in map(type, vars(importlib.import_module(found.name)).values()), found.name


def test_the_package_works_without_triton():
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch, atomattn\n"
        "x = torch.ones(1, 1, 2, 8)\n"
        "print(atomattn.attention(x, x, x).sum().item(), atomattn.select_backend(x, x, x).passed_over['triton'])"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output == "16.0 Triton is not installed\n"
