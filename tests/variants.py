"""Problems with masks and score variants. A GPU takes large ones on every kernel, and a CPU few and small ones.

Ids name the kernel, so `-k cuda-bf16-d128_128` selects what one instantiation can run.
"""

import functools
import math
from dataclasses import dataclass

import pytest
import torch
from accuracy import assert_accurate
from conftest import DEVICES
from problems import KERNEL_SIZES, make_problem

# The lengths, the batch and the heads of each kind of problem.
GPU_KINDS = {
    "dense": ((391, 645), 2, (4, 2)),
    "tall": ((647, 384), 2, (3, 3)),  # With causal, its first rows have no keys.
    "long": ((301, 2311), 2, (6, 2)),  # Forward splits its keys, and backward fuses its passes.
    "waves": ((1101, 1160), 3, (8, 4)),  # Each CTA runs several atoms, which are taller at head size 64.
    "decode": ((1, 3001), 3, (8, 2)),
    "few": ((7, 2500), 2, (8, 2)),
    "packed": ([(1, 70), (330, 330), (0, 0), (133, 557), (20, 7), (3, 1500), (5, 0)], None, (4, 2)),
    "packed-long": ([(1, 1300), (435, 1201), (30, 900)], None, (6, 2)),
}
CPU_KINDS = {
    "dense": ((37, 53), 2, (4, 2)),
    "tall": ((41, 29), 2, (2, 2)),
    "packed": ([(1, 30), (35, 35), (0, 0), (9, 4), (2, 0)], None, (4, 2)),
}
DENSE = ["dense", "tall", "long", "waves", "decode", "few"]
PACKED = ["packed", "packed-long"]


@dataclass
class Case:
    device: str
    dtype: torch.dtype
    sizes: tuple[int, int]
    kind: str

    def __str__(self):
        dtype = "bf16" if self.dtype == torch.bfloat16 else "fp16"
        return f"{self.device}-{dtype}-d{self.sizes[0]}_{self.sizes[1]}-{self.kind}"

    @property
    def is_large(self):
        return self.device == "cuda"

    def problem(self, **options):
        lengths, batch, heads = (GPU_KINDS if self.is_large else CPU_KINDS)[self.kind]
        shape = {"batch": batch, "heads": heads, "sizes": self.sizes, "padding": (2, 3)}
        return make_problem(lengths, self.device, dtype=self.dtype, **shape | options)


def cases(*kinds, every_kernel=False):
    """Gives a test a `case` for each of these kinds of problem, on each device."""
    kernels = [(dtype, sizes) for dtype in (torch.bfloat16, torch.float16) for sizes in KERNEL_SIZES]
    kernels = (kernels if every_kernel else [(torch.bfloat16, (128, 128))]) if "cuda" in DEVICES else []
    found = [Case("cpu", torch.float16, (24, 16), kind) for kind in kinds if kind in [*CPU_KINDS, "paged"]]
    found += [Case("cuda", *kernel, kind) for kernel in kernels for kind in kinds]
    return pytest.mark.parametrize("case", found, ids=str)


def score_shape(problem):
    return (*problem.q.shape[:3], problem.k.shape[2])


def blocks(shape, device):
    """A boolean mask of blocks that are empty, full or random, and large enough to hold any kernel's tiles."""
    keys = shape[-1]
    size = 384 if keys > 2000 else 192 if keys > 1000 else 128 if keys > 300 else 8
    densities = torch.randint(3, (*shape[:-2], *(math.ceil(n / size) for n in shape[-2:])), device=device) / 2
    densities = densities.repeat_interleave(size, -1).repeat_interleave(size, -2)[..., : shape[-2], :keys]
    return torch.rand(shape, device=device) < densities


def as_bias(mask, dtype, hidden=-math.inf, spread=0.0):
    return (spread * torch.randn(mask.shape, device=mask.device)).to(dtype).masked_fill(~mask, hidden)


def slopes(q, steepest=2**-6):
    """The default keeps the furthest keys' weights above the subnormal numbers, which a GPU flushes to zero."""
    return steepest * 2 ** -torch.linspace(0, 4, q.shape[1], device=q.device)


def sinks(q):
    """From one that hardly counts to one that takes most of a long row's weight."""
    return torch.linspace(-1, 8, q.shape[1], device=q.device)


def seed(device):
    return torch.randint(-(2**63), 2**63 - 1, (1,)).to(device)


def image_spans(problem):
    """Runs of tokens that see each other, the first of which may reach back into the cached keys."""
    spans = torch.zeros(len(problem.q), 2, dtype=torch.int32)
    for rows, keys in problem.sequences():
        tokens, length = rows.stop - rows.start, keys.stop - keys.start
        positions = torch.arange(length - tokens, length)
        for first, last in ((-0.2, 0.1), (0.3, 0.8), (0.9, 1.0)):
            start, end = (max(0, length - tokens + int(share * tokens)) for share in (first, last))
            spans[rows][(start <= positions) & (positions < end)] = torch.tensor([start, end], dtype=torch.int32)
    return spans.to(problem.q.device)


def check(problem, *, deterministic=False, **options):
    """Holds a problem with these further options to the accuracy rule, and its sinks' gradient too."""
    problem.options |= options
    problem.check(problem.run(deterministic=deterministic))
    if "sinks" not in problem.options:
        return

    if problem.grad_lse is not None:
        problem.grad_lse = problem.grad_lse.nan_to_num(1.0)  # The rows outside every sequence now count.
    # The sinks are so few that the yardstick would often be exact by luck, unless several gradients make one row.
    draws = 32 // problem.q.shape[1]
    assert_accurate(*(x.flatten() for x in gradients_of("sinks", problem, draws, deterministic=deterministic)))


def gradients_of(name, problem, draws=1, **options):
    """An option's gradients for several grad_outs: atomattn's and the yardstick's, in q's dtype, and the exact ones."""

    def gradient(problem, attend, dtype):
        leaf = problem.options[name].detach().to(dtype).requires_grad_()
        out, lse = attend(*problem.inputs, **{name: leaf})
        outputs, rest = ([out], []) if problem.grad_lse is None else ([out, lse], [problem.grad_lse])
        grads = ([problem.grad_out.roll(draw, -1), *rest] for draw in range(draws))
        return torch.stack([torch.autograd.grad(outputs, leaf, x, retain_graph=True)[0] for x in grads])

    given, wide = problem.options[name].dtype, problem.to(torch.float64)
    found, plain = (
        gradient(problem, x, given) for x in (functools.partial(problem.attend, **options), problem.reference)
    )
    return found.to(problem.q.dtype), plain.to(problem.q.dtype), gradient(wide, wide.reference, torch.float64)
