"""Calls on DTensors. Each rank runs the plain call on its part of q, with what that part needs of everything else.

A tensor's dimensions are spelt as a string: b for the batch, h for heads, s for q's rows and a dot for any other.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from atomattn import dropout
from atomattn.training_checks import Extras, Options, check_inputs

# Its multiples set the ranks' dropout seeds apart.
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def is_sharded(tensor: object) -> bool:
    """Whether this is a DTensor. Asking does not import torch's distributed package, which is slow."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


class _Split:
    """How the work is divided: each dimension of the mesh cuts the one of b, h and s that it cuts in q, or none."""

    def __init__(self, q: Any, dims: str, heads_kv: int = 1) -> None:
        self.mesh, self.roles = q.device_mesh, ""
        for index, placement in enumerate(q.placements):
            role = dims[placement.dim] if placement.is_shard() and q.shape[placement.dim] > 1 else "."
            # Rather than repeat each other's work, ranks that hold different parts take different heads.
            role = "h" if role == "." and placement.is_shard() else role
            parts = self._parts("h") * self.mesh.size(index)
            fits = q.shape[1] % parts == 0 and (heads_kv == 1 or heads_kv % parts == 0)
            self.roles += "." if role == "h" and not fits else role

    def _parts(self, role: str) -> int:
        return math.prod([self.mesh.size(index) for index, known in enumerate(self.roles) if known == role])

    def _placements(self, shape: Sequence[int], dims: str, are_shares: bool = False) -> list[Any]:
        """With `are_shares`, the copies of a tensor that several ranks use are shares of a sum."""
        from torch.distributed.tensor import Partial, Replicate, Shard

        def place(role: str) -> Any:
            if role != "." and role in dims and shape[dims.index(role)] > 1:
                return Shard(dims.index(role))
            return Partial() if are_shares and role != "." else Replicate()

        return [place(role) for role in self.roles]

    def local(self, tensor: Any, dims: str = "") -> Any:
        """This rank's part. A plain tensor counts as the whole, and the same on every rank."""
        from torch.distributed.tensor import DTensor

        if tensor is None:
            return None
        dims = dims[max(0, len(dims) - tensor.dim()) :]
        tensor = tensor if is_sharded(tensor) else DTensor.from_local(tensor, self.mesh)
        placed = tensor.redistribute(self.mesh, self._placements(tensor.shape, dims))
        return placed.to_local(grad_placements=self._placements(tensor.shape, dims, are_shares=True))

    def whole(self, part: Tensor, dims: str, shape: Sequence[int], like: Any = None) -> Tensor:
        """The DTensor that all ranks' results make, placed as `like` is."""
        from torch.distributed.tensor import DTensor, Replicate

        order = sorted(range(part.dim()), key=part.stride().__getitem__, reverse=True)
        layout = torch.empty_permuted(shape, order, device="meta")
        placements = self._placements(shape, dims, are_shares=True)
        result = DTensor.from_local(part, self.mesh, placements, shape=layout.shape, stride=layout.stride())
        if not is_sharded(like):
            return result
        return result.redistribute(self.mesh, [Replicate() if p.is_partial() else p for p in like.placements])

    def first_row(self, rows: int) -> int:
        first = 0
        for index, role in enumerate(self.roles):
            if role == "s":
                step = -(-rows // self.mesh.size(index))
                skipped = min(rows, step * self.mesh.get_local_rank(index))
                first, rows = first + skipped, min(step, rows - skipped)
        return first

    def own_seed(self, seed: Tensor) -> Tensor:
        """Equal on ranks that repeat each other's work, and different on all others."""
        part = 0
        for index, role in enumerate(self.roles):
            if role != ".":
                part = part * self.mesh.size(index) + self.mesh.get_local_rank(index)
        return self.local(seed) ^ (part * _GOLDEN_RATIO % 2**63)  # type: ignore[no-any-return]


class _Call:
    """One rank's share of a dense or packed call."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options) -> None:
        check_inputs(options, q, k, v, extras._replace(dropout_seed=None))
        is_dense = q.dim() == 4
        self.rows, self.keys, self.lse = ("bhs.", "bh..", "bhs") if is_dense else (".h.", ".h.", "h.")
        self.split = split = _Split(q, self.rows, k.shape[1])
        self.inputs = split.local(q, self.rows), split.local(k, self.keys), split.local(v, self.keys)
        self.extras = Extras(
            mask=split.local(extras.mask, "bhs."),
            sinks=split.local(extras.sinks, "h"),
            alibi_slopes=split.local(extras.alibi_slopes, "h"),
            dropout_seed=None if extras.dropout_seed is None else split.own_seed(extras.dropout_seed),
            cu_seqlens_q=split.local(extras.cu_seqlens_q),
            cu_seqlens_k=split.local(extras.cu_seqlens_k),
            spans=split.local(extras.spans),
        )
        self.options = options
        if is_dense:
            offset = k.shape[2] - q.shape[2] if options.causal_offset is None else options.causal_offset
            self.options = options._replace(causal_offset=offset + split.first_row(q.shape[2]))


def attend(
    plain: Callable[..., Any], q: Any, k: Tensor, v: Tensor, extras: Extras, options: Options, return_lse: bool
) -> Tensor | tuple[Tensor, Tensor]:
    if options.dropout_p and extras.dropout_seed is None:
        extras = extras._replace(dropout_seed=_agreed_seed(q))
    call = _Call(q, k, v, extras, options)
    out, lse = plain(*call.inputs, call.extras, call.options, True)
    out = call.split.whole(out, call.rows, (*q.shape[:-1], v.shape[-1]), like=q)
    lse_shape = q.shape[:3] if q.dim() == 4 else (q.shape[1], q.shape[0])
    return (out, call.split.whole(lse, call.lse, lse_shape)) if return_lse else out


def differentiate(plain: Callable[..., Any], tensors: Sequence[Any], extras: Extras, options: Options) -> list[Tensor]:
    """The tensors are grad_out, q, k, v, out, the LSE and its gradient."""
    grad_out, q, k, v, out, lse, grad_lse = tensors
    call = _Call(q, k, v, extras, options)
    split = call.split
    results = split.local(out, call.rows), split.local(lse, call.lse), split.local(grad_lse, call.lse)
    gradients = plain((split.local(grad_out, call.rows), *call.inputs, *results), call.extras, call.options)
    described = zip(gradients, (call.rows, call.keys, call.keys), (q, k, v), strict=True)
    return [split.whole(gradient, dims, x.shape, like=x) for gradient, dims, x in described]


def merge(plain: Callable[..., Any], outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    rows, lse_dims = ("bhs.", "bhs") if outs[0].dim() == 4 else ("sh.", "hs")
    split = _Split(outs[0], rows)
    out, lse = plain([split.local(x, rows) for x in outs], [split.local(x, lse_dims) for x in lses])
    return split.whole(out, rows, outs[0].shape, like=outs[0]), split.whole(lse, lse_dims, lses[0].shape)


def _agreed_seed(q: Any) -> Tensor:
    """The ranks' generators may differ, so each takes the largest of their draws."""
    from torch.distributed.tensor import DTensor, Partial

    return DTensor.from_local(dropout.draw_seed(q.device), q.device_mesh, [Partial("max")] * q.device_mesh.ndim)
