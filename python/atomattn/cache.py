"""Writing new keys and values into a paged cache."""

import torch
from torch import Tensor

from atomattn import _C, backends, checks, layouts, tracing
from atomattn.params.ops import append_params


def append_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """Stores k [T, Hk, D] and v [T, Hk, Dv] in the caches [NB, P, Hk, D] and [NB, P, Hk, Dv], outside autograd.

    Token t goes to `slots[t]`, which is page * P + offset. A slot of -1, or any other outside the cache, skips its
    token. Rows of k and v beyond the last slot are ignored. No two tokens may name the same slot.
    """
    append = torch.ops.atomattn.append_kv if tracing.is_traced(k) else _append
    append(k, v, k_cache, v_cache, slots)


@tracing.op("append_kv(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots) -> ()")
def _append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    params = _kernel_params(None, k, v, k_cache, v_cache, slots)
    if params is None:
        return _append_with_torch(k, v, k_cache, v_cache, slots)
    device = k.get_device()
    stream = torch._C._cuda_getCurrentRawStream(device)
    _C.append_kv(
        params, k.data_ptr(), v.data_ptr(), k_cache.data_ptr(), v_cache.data_ptr(), slots.data_ptr(), device, stream
    )
    torch.autograd.graph.increment_version((k_cache, v_cache))


@layouts.by_layout
def _kernel_params(_: None, *tensors: Tensor) -> _C.AppendParams | None:
    return append_params(*tensors) if _check(*tensors) == "cute" else None


def _check(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> str:
    """Returns the backend."""
    dims = ("pages", "page_size", "heads", "head_size")
    pages, page_size, heads, head_size = checks.tensor("k_cache", k_cache, *dims).shape
    backend = backends.choose(k_cache.device)
    backends.check_dtype(backend, "k_cache", k_cache.dtype)
    checks.like("v_cache", v_cache, k_cache, pages=pages, page_size=page_size, heads=heads, head_size=None)
    checks.writable("k_cache", k_cache)
    checks.writable("v_cache", v_cache)
    tokens = checks.like("k", k, k_cache, tokens=None, heads=heads, head_size=head_size).shape[0]
    checks.like("v", v, k_cache, tokens=tokens, heads=heads, head_size=v_cache.shape[3])
    if len(checks.integers("slots", slots, "tokens", device=k_cache.device)) > tokens:
        raise ValueError(f"slots must have at most as many tokens as k ({tokens}), not {len(slots)}")
    return backend


@torch.no_grad()
def _append_with_torch(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    pages, page_size = k_cache.shape[:2]
    slots = slots.long()
    (tokens,) = torch.where((slots >= 0) & (slots < pages * page_size))
    place = slots[tokens] // page_size, slots[tokens] % page_size
    k_cache[place], v_cache[place] = k[tokens], v[tokens]
