"""What dense and packed attention require of their arguments."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from atomattn import checks, layouts, masks
from atomattn.backends import choice
from atomattn.params import Band


class Options(NamedTuple):
    """A call's options, in the order that its op takes them."""

    causal: bool
    left: int
    right: int
    causal_offset: int | None
    chunk: int
    backend: str | None
    deterministic: bool
    scale: float | None
    softcap: float | None
    dropout_p: float

    @property
    def band(self) -> Band:
        return Band(*self[:5])


class Extras(NamedTuple):
    """A call's optional tensors, in the order that its op takes them. The first two may need gradients."""

    mask: Tensor | None = None
    sinks: Tensor | None = None
    packed_mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    dropout_seed: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    spans: Tensor | None = None


@checks.remembered
def check_options(
    causal: bool,
    window: Sequence[int] | None,
    causal_offset: int | None,
    chunk: int | None,
    backend: str | None,
    deterministic: bool,
    scale: float | None,
    softcap: float | None,
    dropout_p: float,
) -> Options:
    if not 0 <= (dropout_p := _number("dropout_p", dropout_p)) < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, not {dropout_p}")
    return Options(
        checks.flag("causal", causal),
        *checks.window(window),
        None if causal_offset is None else checks.whole("causal_offset", causal_offset, -checks.MAX_LENGTH),
        checks.chunk(chunk),
        backend,
        checks.flag("deterministic", deterministic),
        None if scale is None else _number("scale", scale),
        None if softcap is None else _number("softcap", softcap),
        dropout_p,
    )


def _number(name: str, value: float) -> float:
    """Reading a symbolic float would tie a compiled graph to its value."""
    return value if isinstance(value, (float, int, torch.SymFloat)) else checks.real(name, value)


def check_inputs(options: Options, q: Tensor, k: Tensor, v: Tensor, extras: Extras) -> tuple[str, int | None]:
    """Returns the backend, and the number of sequences if they are packed."""
    is_packed = extras.cu_seqlens_q is not None or extras.cu_seqlens_k is not None
    dims = ("tokens", "heads", "head_size") if is_packed else ("batch", "heads", "length", "head_size")
    checks.tensor("q", q, *dims)
    checks.tensor("v", v, *dims)
    head_dims = choice.head_sizes(q, v, options.backend)
    sizes: dict[str, int | None] = dict.fromkeys(dims) | {"head_size": head_dims[0]}
    backend = choice.select(q.device, q.dtype, head_dims, options.backend).backend
    checks.like("k", k, q, **sizes | ({} if is_packed else {"batch": q.shape[0]}))
    checks.like("v", v, q, **dict(zip(dims, (*k.shape[:-1], None), strict=True)))
    checks.head_ratio(
        checks.whole("q's heads", q.shape[1], 0, checks.MAX_HEADS), k.shape[1], ("q's heads", "k's heads")
    )
    for name, x in (("q", q), ("k", k)):
        checks.whole(f"the number of rows in {name}, over all heads,", x.numel() // x.shape[-1], 0)
    if extras.dropout_seed is not None:
        checks.like("dropout_seed", extras.dropout_seed, q.new_empty(0, dtype=torch.int64), length=1)
    if is_packed:
        return backend, _check_packing(options, q, extras)
    if extras.spans is not None:
        raise ValueError("spans must be None for dense tensors, which take a mask")
    if extras.mask is not None:
        masks.check_mask(extras.mask, q, k)
    return backend, None


def _check_packing(options: Options, q: Tensor, extras: Extras) -> int:
    """Returns the number of sequences."""
    if extras.mask is not None:
        raise ValueError("mask must be None for packed sequences")
    if extras.spans is not None:
        shape = list(checks.integers("spans", extras.spans, "tokens", "2", device=q.device).shape)
        if shape != [len(q), 2]:
            raise ValueError(f"spans must have the shape [tokens, 2] = [{len(q)}, 2], not {shape}")
    if options.causal_offset is not None:
        raise ValueError("causal_offset must be None for packed sequences, whose offsets follow from their lengths")
    counts = [
        checks.integers(name, x, "batch + 1", device=q.device).shape[0]
        for name, x in (("cu_seqlens_q", extras.cu_seqlens_q), ("cu_seqlens_k", extras.cu_seqlens_k))
    ]
    if counts[0] != counts[1] or not counts[0]:
        raise ValueError(
            f"cu_seqlens_q and cu_seqlens_k must both have batch + 1 entries, not {counts[0]} and {counts[1]}"
        )
    return counts[0] - 1


def check_results(q: Tensor, v: Tensor, out: Tensor, grad_out: Tensor, lse: Tensor, grad_lse: Tensor | None) -> None:
    """Checks what backward takes beside the forward call's inputs."""
    is_dense = q.dim() == 4
    sizes = dict(zip(("batch", "heads", "length") if is_dense else ("tokens", "heads"), q.shape, strict=False))
    checks.like("out", out, q, **sizes, head_size=v.shape[-1])
    checks.like("grad_out", grad_out, q, **sizes, head_size=v.shape[-1])
    lse_model = q.new_empty(0, dtype=layouts.lse_dtype(q))
    lse_sizes = sizes if is_dense else dict(reversed(sizes.items()))
    checks.like("lse", lse, lse_model, **lse_sizes)
    if grad_lse is not None:
        checks.like("grad_lse", grad_lse, lse_model, **lse_sizes)
