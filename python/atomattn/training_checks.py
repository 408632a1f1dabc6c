"""What dense and packed attention require of their arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from atomattn import backends, checks, layouts


class Options(NamedTuple):
    """A call's options, in the order that its op takes them. The scale is last, since no launch is prepared for it."""

    causal: bool
    left: int
    right: int
    causal_offset: int | None
    backend: str | None
    deterministic: bool
    scale: float | None


def check_options(
    causal: bool,
    window: Sequence[int] | None,
    causal_offset: int | None,
    backend: str | None,
    deterministic: bool,
    scale: float | None,
) -> Options:
    offset = None if causal_offset is None else checks.whole("causal_offset", causal_offset, -checks.MAX_LENGTH)
    return Options(
        checks.flag("causal", causal),
        *checks.window(window),
        offset,
        backend,
        checks.flag("deterministic", deterministic),
        scale,
    )


def check_inputs(
    options: Options, q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor | None, cu_k: Tensor | None
) -> tuple[str, int | None]:
    """Returns the backend, and the number of sequences if they are packed."""
    is_packed = cu_q is not None or cu_k is not None
    dims = ("tokens", "heads", "head_size") if is_packed else ("batch", "heads", "length", "head_size")
    backend = backends.choose(checks.tensor("q", q, *dims).device, options.backend)
    backends.check_dtype(backend, "q", q.dtype)
    sizes: dict[str, int | None] = dict.fromkeys(dims) | {"head_size": checks.head_size("q's head size", q.shape[-1])}
    checks.like("k", k, q, **sizes | ({} if is_packed else {"batch": q.shape[0]}))
    checks.like("v", v, q, **dict(zip(dims, (*k.shape[:-1], None), strict=True)))
    checks.head_size("v's head size", v.shape[-1])
    checks.head_ratio(
        checks.whole("q's heads", q.shape[1], 0, checks.MAX_HEADS), k.shape[1], ("q's heads", "k's heads")
    )
    for name, x in (("q", q), ("k", k)):
        checks.whole(f"the number of rows in {name}, over all heads,", x.numel() // x.shape[-1], 0)
    if not is_packed:
        return backend, None

    if options.causal_offset is not None:
        raise ValueError("causal_offset must be None for packed sequences, whose offsets follow from their lengths")
    counts = [
        checks.integers(name, x, "batch + 1", device=q.device).shape[0]
        for name, x in (("cu_seqlens_q", cu_q), ("cu_seqlens_k", cu_k))
    ]
    if counts[0] != counts[1] or not counts[0]:
        raise ValueError(
            f"cu_seqlens_q and cu_seqlens_k must both have batch + 1 entries, not {counts[0]} and {counts[1]}"
        )
    return backend, counts[0] - 1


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
