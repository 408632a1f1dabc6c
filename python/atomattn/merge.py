"""Merging attention results over disjoint sets of keys."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from atomattn import _C, checks, layouts, sharding, tracing
from atomattn.backends import devices, torch_merge
from atomattn.params.ops import merge_params, moved_merge_params


def merge_states(outs: Sequence[Tensor], lses: Sequence[Tensor], *, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the output and the LSE over all the parts' keys. Differentiable.

    The parts are packed (outs [T, H, D] with lses [H, T]) or dense ([B, H, S, D] with [B, H, S]). An infinite LSE
    marks a row without keys, whose output is ignored even if it is NaN. A row without keys in any part gets the
    output 0 and the LSE -inf. `out` may be one of `outs`, but must not otherwise overlap an input.
    """
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, Sequence):
            raise TypeError(f"{name} must be a list or tuple of tensors, not {type(parts).__name__}")
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs and lses must have the same length of at least 1, not {len(outs)} and {len(lses)}")

    tensors = *outs, *lses, out
    tracing.refuse_tangents(*outs, *lses)
    is_traced = tracing.is_traced(*tensors)
    needs_grad = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors)
    if not (is_traced or needs_grad):
        return _merge(outs, lses, out)

    if is_traced or out is not None:
        _check(outs, lses, out)
    if sharding.is_sharded(outs[0]):
        merged, lse = sharding.merge(merge_states, outs, lses)
        return merged if out is None else out.copy_(merged), lse
    if needs_grad and out is not None:
        # Backward needs each part as it was before `out` overwrote it. A tracer's tensors may have no storage.
        outs = [x.clone() if is_traced or x.untyped_storage() is out.untyped_storage() else x for x in outs]
    merged, lse = torch.ops.atomattn.merge_states(outs, lses) if is_traced else _Merge.apply(*outs, *lses)  # type: ignore[no-untyped-call]
    return merged if out is None else out.copy_(merged), lse


def _check(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor | None) -> None:
    dense = isinstance(outs[0], Tensor) and outs[0].dim() >= 4
    dims = ("batch", "heads", "tokens", "head_size") if dense else ("tokens", "heads", "head_size")
    first = checks.tensor("outs[0]", outs[0], *dims)
    sizes = dict(zip(dims, first.shape, strict=True))
    lse_sizes = {dim: sizes[dim] for dim in (dims[:-1] if dense else ("heads", "tokens"))}
    first_lse = checks.tensor("lses[0]", lses[0], *lse_sizes, device=first.device)
    for dim, size in sizes.items():
        checks.whole(f"outs' {dim.replace('_', ' ')}", size, 1 if dim == "head_size" else 0)

    wide_dtypes = (torch.float32,) if devices.backend_of(first.device) == "cute" else (torch.float32, torch.float64)
    for name, dtype, allowed in (
        ("outs", first.dtype, (torch.float16, torch.bfloat16, *wide_dtypes)),
        ("lses", first_lse.dtype, wide_dtypes),
    ):
        if dtype not in allowed:
            raise TypeError(f"{name} must have the dtype {' or '.join(map(str, allowed))}, not {dtype}")

    for index, (part, lse) in enumerate(zip(outs, lses, strict=True)):
        checks.like(f"outs[{index}]", part, first, **sizes)
        checks.like(f"lses[{index}]", lse, first_lse, **lse_sizes)
    if out is not None:
        checks.writable("out", checks.like("out", out, first, **sizes))


def _allocate(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    lse = torch.empty_like(lses[0], memory_format=torch.contiguous_format)
    return torch.empty_like(outs[0]) if out is None else out, lse


@layouts.by_layout
def _kernel_params(parts: int, out: Tensor | None, *states: Tensor) -> _C.MergeParams | None:
    """None unless one launch of the kernel does the merge."""
    outs, lses = states[:parts], states[parts:]
    _check(outs, lses, out)
    if not outs[0].is_cuda or parts > _C.MAX_MERGE_PARTS:
        return None
    return merge_params(outs, lses, *_allocate(outs, lses, out))


@tracing.op("merge_states(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)", _allocate, differentiable=True)
def _merge(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    params = _kernel_params(len(outs), out, *outs, *lses)
    merged, lse = _allocate(outs, lses, out)
    if params is not None:
        _launch(moved_merge_params(params, outs, lses, merged, lse), merged)
    elif merged.is_cuda:
        _merge_in_rounds(outs, lses, merged, lse)
    else:
        for result, wide in zip((merged, lse), torch_merge.merge(outs, lses), strict=True):
            result.copy_(wide)
    return merged, lse


def _launch(params: _C.MergeParams, out: Tensor) -> None:
    device = out.get_device()
    _C.merge_states(params, device, torch._C._cuda_getCurrentRawStream(device))
    torch.autograd.graph.increment_version(out)


def _merge_in_rounds(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor) -> None:
    most = _C.MAX_MERGE_PARTS
    while len(outs) > most:
        # The running result stays in float32, so that the output is rounded once.
        running, running_lse = _allocate(outs, lses, out.new_empty(out.shape, dtype=torch.float32))
        _launch(merge_params(outs[:most], lses[:most], running, running_lse), running)
        outs, lses = [running, *outs[most:]], [running_lse, *lses[most:]]
    _launch(merge_params(outs, lses, out, lse), out)


def _gradients(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    return torch_merge.gradients(*_halves(ctx.saved_tensors), grad_out, grad_lse)


def _halves(states: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return states[: len(states) // 2], states[len(states) // 2 :]


def _save(ctx: Any, inputs: tuple[Sequence[Tensor], Sequence[Tensor]], output: object) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1])


torch.library.register_autograd("atomattn::merge_states", _gradients, setup_context=_save, lib=tracing.library)


class _Merge(torch.autograd.Function):
    """The op's own gradients, at a lower cost on the host. Takes the outs and then the lses, one argument each."""

    @staticmethod
    def forward(ctx: Any, *states: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*states)
        return _merge(*_halves(states))

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor, ...]:
        grad_outs, grad_lses = _gradients(ctx, grad_out, grad_lse)
        return *grad_outs, *grad_lses
