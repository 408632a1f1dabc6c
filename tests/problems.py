"""Dense and packed attention problems, run forward and backward on dirty memory and held to the accuracy rule."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from accuracy import assert_accurate, assert_accurate_lse, gradient_term_sizes
from batches import dirty_memory

import atomattn
from atomattn import reference

# A pair (Sq, Sk) stands for a dense problem, and a list of pairs for a packed one. Backward fuses its passes for the
# long ones, at head sizes up to 128 and unless it has to be deterministic.
SHORT = {"dense": (150, 203), "packed": [(1, 70), (130, 130), (0, 0), (33, 257), (20, 7)]}
LONG = {"dense-long": (141, 1100), "packed-long": [(1, 1300), (135, 1001), (30, 900)]}
KINDS = SHORT | LONG
# The sizes of K and V that have kernels of their own.
KERNEL_SIZES = [(64, 64), (128, 128), (192, 128), (192, 192), (256, 256)]


class Results(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    dq: torch.Tensor
    dk: torch.Tensor
    dv: torch.Tensor


@dataclass
class Problem:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    grad_out: torch.Tensor
    grad_lse: torch.Tensor | None
    offsets: dict[str, torch.Tensor]
    options: dict

    @property
    def inputs(self):
        return self.q, self.k, self.v

    def attend(self, q, k, v, **options):
        call = atomattn.varlen_attention if self.offsets else atomattn.attention
        return call(q, k, v, **self.offsets, return_lse=True, **self.options | options)

    def backward(self, out, lse, **options):
        options = self.offsets | self.options | options
        return atomattn.attention_backward(self.grad_out, *self.inputs, out, lse, grad_lse=self.grad_lse, **options)

    def differentiate(self, attend=None, **options):
        """The results of `attend(q, k, v)` through autograd."""
        leaves = [x.detach().requires_grad_() for x in self.inputs]
        outputs = (attend or self.attend)(*leaves, **options)
        grads = [self.grad_out] if self.grad_lse is None else [self.grad_out, self.grad_lse]
        return Results(*(x.detach() for x in outputs), *torch.autograd.grad(outputs[: len(grads)], leaves, grads))

    def run(self, **options):
        with dirty_memory():
            return self.differentiate(**options)

    def to(self, dtype):
        tensors = {name: getattr(self, name).to(dtype) for name in ("q", "k", "v", "grad_out")}
        grad_lse = None if self.grad_lse is None else self.grad_lse.to(torch.promote_types(dtype, torch.float32))
        return replace(self, grad_lse=grad_lse, **tensors)

    def expected(self):
        """The reference's results, in this problem's dtype."""
        return self.differentiate(self.reference)

    def check(self, results):
        wide = self.to(torch.float64)
        term_sizes = [None, None, *wide._term_sizes()]
        for name, *compared, sizes in zip(
            Results._fields, results, self.expected(), wide.expected(), term_sizes, strict=True
        ):
            try:
                assert_accurate_lse(*compared) if name == "lse" else assert_accurate(*compared, sizes)
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None

    def sequences(self):
        """Each packed sequence's rows of q and of k."""
        bounds = (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in self.offsets.values())
        return list(zip(*bounds, strict=True))

    def reference(self, q, k, v, **options):
        call = reference.varlen_attention if self.offsets else reference.attention
        return call(q, k, v, **self.offsets, return_lse=True, **self.options | options)

    def _term_sizes(self):
        if not self.offsets:
            grad_lse = self.q.new_zeros(self.q.shape[:3]) if self.grad_lse is None else self.grad_lse
            return gradient_term_sizes(self.grad_out, grad_lse, *self.inputs, **self.options)
        grad_lse = self.q.new_zeros(self.q.shape[:2]) if self.grad_lse is None else self.grad_lse.T
        dq, dk, dv = (x.new_zeros(x.shape[:2]) for x in self.inputs)
        for rows, keys in self.sequences():
            parts = self.grad_out[rows], grad_lse[rows], self.q[rows], self.k[keys], self.v[keys]
            options = {name: x[rows] if name == "spans" else x for name, x in self.options.items()}
            dq[rows], dk[keys], dv[keys] = (x[0].T for x in gradient_term_sizes(*map(_as_dense, parts), **options))
        return dq, dk, dv


def _as_dense(packed):
    return packed.transpose(0, 1)[None]


def make_problem(
    lengths,
    device,
    *,
    dtype=torch.bfloat16,
    batch=2,
    heads=(4, 2),
    sizes=(64, 64),
    padding=(0, 0),
    with_grad_lse=False,
    **options,
):
    """A random problem. Packed tensors get `padding` rows of NaN before their first sequence and after their last."""
    packed = isinstance(lengths, list)
    sides = list(zip(*lengths, strict=True)) if packed else lengths

    def random(side, size):
        if not packed:
            return torch.randn(batch, heads[side], sides[side], size, dtype=dtype, device=device)
        rows = torch.randn(sum(sides[side]), heads[side], size, dtype=dtype, device=device)
        return torch.nn.functional.pad(rows, (0, 0, 0, 0, *padding), value=math.nan)

    q, k, v, grad_out = random(0, sizes[0]), random(1, sizes[0]), random(1, sizes[1]), random(0, sizes[1])
    grad_lse, offsets = None, {}
    if with_grad_lse:
        grad_lse = 4 * random(0, 1)[..., 0].to(torch.promote_types(dtype, torch.float32))
        grad_lse = grad_lse.T if packed else grad_lse
    if packed:
        for name, side in zip(("cu_seqlens_q", "cu_seqlens_k"), sides, strict=True):
            offsets[name] = torch.tensor(
                [*itertools.accumulate(side, initial=padding[0])], dtype=torch.int32, device=device
            )
    return Problem(q, k, v, grad_out, grad_lse, offsets, options)


def check_random_problem(lengths, device, *, deterministic=False, **arguments):
    problem = make_problem(lengths, device, **arguments)
    problem.check(problem.run(deterministic=deterministic))
