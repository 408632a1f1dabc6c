"""Writing new keys and values into a paged cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from atomattn import _C, checks, fp8, layouts, tracing
from atomattn.backends import devices, torch_append
from atomattn.params.ops import Rotary, append_params, cache_scale

_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
NO_ROTARY = Rotary()
_NO_ADDRESSES = (0,) * len(NO_ROTARY)
_NO_SCALE = cache_scale(1.0)

# k, v, their caches, the slots, the rotary embedding and the two scales.
Append = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Rotary, fp8.Scale, fp8.Scale], None]


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    q: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    interleaved: bool = False,
) -> None:
    """Stores k [T, Hk, D] and v [T, Hk, Dv] in the caches [NB, P, Hk, D] and [NB, P, Hk, Dv], outside autograd.

    Token t goes to `slots[t]`, which is page * P + offset. A slot of -1, or any other outside the cache, stores
    nothing. Rows beyond the last slot are ignored. No two tokens may name the same slot. An FP8 cache gets
    `k / k_scale` and `v / v_scale`, saturated.

    `cos` and `sin` are [positions, R / 2], and rotate the first R columns of each head: those of k on its way into the
    cache, and those of q [T, H, D] in place. Token t takes their row `positions[t]`, or t without `positions`. Column i
    pairs with i + R / 2, or if `interleaved` column 2i with 2i + 1.
    """
    if interleaved is not False:
        interleaved = checks.flag("interleaved", interleaved)
    if tracing.is_traced(k, v, k_cache, v_cache, slots, q, cos, sin, positions, k_scale, v_scale):
        scales = fp8.to_op_arguments(k_scale, v_scale)
        torch.ops.atomattn.append_kv(k, v, k_cache, v_cache, slots, q, cos, sin, positions, interleaved, *scales)
    else:
        is_plain = q is None and cos is None and sin is None and positions is None
        rotary = NO_ROTARY if is_plain else Rotary(q, cos, sin, positions)
        append = prepare_append(interleaved, k, v, k_cache, v_cache, slots, q, cos, sin, positions)
        append(k, v, k_cache, v_cache, slots, rotary, k_scale, v_scale)


@tracing.op(
    "append_kv(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, Tensor(c!)? q, Tensor? cos, "
    f"Tensor? sin, Tensor? positions, bool interleaved, {fp8.SCALES_SCHEMA}) -> ()"
)
def _append_op(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *rest: Any) -> None:
    rotary, interleaved, scales = Rotary(*rest[:4]), rest[4], fp8.from_op_arguments(*rest[5:])
    append = prepare_append(interleaved, k, v, k_cache, v_cache, slots, *rotary)
    append(k, v, k_cache, v_cache, slots, rotary, *scales)


@layouts.by_layout
def prepare_append(
    interleaved: bool, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *rest: Tensor | None
) -> Append:
    """The append for tensors laid out like these. On a GPU, it reads only the addresses of k and v."""
    backend, rotary = _check(k, v, k_cache, v_cache, slots), Rotary(*rest)
    if any(x is not None for x in rotary):
        _check_rotary(rotary, k, len(slots))
    if backend != "cute":
        return functools.partial(torch_append.append, interleaved)
    params, device = append_params(k, v, k_cache, v_cache, slots, rotary, interleaved), k.get_device()

    def append(
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        rotary: Rotary,
        k_scale: Any,
        v_scale: Any,
    ) -> None:
        _C.append_kv(
            params,
            (k.data_ptr(), v.data_ptr(), k_cache.data_ptr(), v_cache.data_ptr(), slots.data_ptr()),
            _NO_ADDRESSES if rotary.cos is None else [0 if x is None else x.data_ptr() for x in rotary],
            _NO_SCALE if k_scale is None else cache_scale(k_scale := fp8.check_scale("k_scale", k_scale, k_cache)),
            _NO_SCALE if v_scale is None else cache_scale(v_scale := fp8.check_scale("v_scale", v_scale, v_cache)),
            device,
            torch._C._cuda_getCurrentRawStream(device),
        )
        torch._C._increment_version((k_cache, v_cache) if rotary.q is None else (k_cache, v_cache, rotary.q))

    return append


def _check(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> str:
    """Returns the backend."""
    dims = ("pages", "page_size", "heads", "head_size")
    pages, page_size, heads, head_size = checks.tensor("k_cache", k_cache, *dims).shape
    backend = devices.backend_of(k_cache.device)
    checks.like("v_cache", v_cache, k_cache, pages=pages, page_size=page_size, heads=heads, head_size=None)
    checks.writable("k_cache", k_cache)
    checks.writable("v_cache", v_cache)
    checks.tensor("k", k, "tokens", "heads", "head_size", device=k_cache.device)
    name, model = ("k", k) if k_cache.dtype in fp8.DTYPES else ("k_cache", k_cache)
    _check_dtype(name, model, backend)
    tokens = checks.like("k", k, model, tokens=None, heads=heads, head_size=head_size).shape[0]
    checks.like("v", v, model, tokens=tokens, heads=heads, head_size=v_cache.shape[3])
    if len(checks.integers("slots", slots, "tokens", device=k_cache.device)) > tokens:
        raise ValueError(f"slots must have at most as many tokens as k ({tokens}), not {len(slots)}")
    return backend


def _check_dtype(name: str, tensor: Tensor, backend: str) -> None:
    allowed = _KERNEL_DTYPES if backend == "cute" else (*_KERNEL_DTYPES, torch.float64)
    if tensor.dtype not in allowed:
        raise TypeError(f"{name} must have the dtype {' or '.join(map(str, allowed))}, not {tensor.dtype}")


def _check_rotary(rotary: Rotary, k: Tensor, tokens: int) -> None:
    cos = checks.tensor("cos", rotary.cos, "positions", "angles", device=k.device)
    _check_dtype("cos", cos, devices.backend_of(k.device))
    checks.like("sin", rotary.sin, cos, positions=cos.shape[0], angles=cos.shape[1])
    checks.whole("cos's angles, one for each pair of columns,", cos.shape[1], 1, k.shape[2] // 2)
    checks.whole("cos's positions", cos.shape[0], tokens if rotary.positions is None else min(1, tokens))
    if rotary.positions is not None:
        checks.whole(
            "positions' tokens", len(checks.integers("positions", rotary.positions, "tokens", device=k.device)), tokens
        )
    if rotary.q is not None:
        checks.writable("q", checks.like("q", rotary.q, k, tokens=None, heads=None, head_size=k.shape[2]))
        checks.whole("q's tokens", len(rotary.q), tokens)
