"""Compiles what some calls would launch on an sm86, without a GPU, and prints each kernel's shared memory.

The compiler refuses code that the interpreter takes. Triton is one or the other for a whole process.
"""

from types import SimpleNamespace

import torch
import triton
from batches import make_batch
from problems import make_problem
from triton.backends.compiler import GPUTarget

from atomattn.backends import choice

run = triton.JITFunction.run


def compile_only(kernel, *arguments, warmup, **options):
    print(run(kernel, *arguments, warmup=True, **options).metadata.shared)


triton.JITFunction.run = compile_only
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 86, 32),
    )
)
choice._obstacle = lambda *_: None

variants = {"softcap": 9, "alibi_slopes": torch.ones(4), "sinks": torch.ones(4), "dropout_p": 0.1, "chunk": 99}
variants["mask"] = torch.ones(1024, requires_grad=True)
dense = make_problem((1, 1024), "cpu", batch=1, sizes=(256, 256), with_grad_lse=True, **variants)
dense.differentiate(backend="triton")
make_problem([(40, 40)], "cpu", dtype=torch.float32, sizes=(512, 128)).differentiate(backend="triton")

paged = make_batch([(1, 90)], "cpu", head_dim=512, tree_mask=torch.ones(1, 1, dtype=torch.bool))
paged.k_cache = paged.v_cache = paged.k_cache.to(torch.float8_e4m3fn)
paged.attend(paged.plan(backend="triton"), k_scale=torch.ones(2), sinks=torch.ones(8))
