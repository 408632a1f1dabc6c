"""Routes torch's own `scaled_dot_product_attention` and `varlen_attn` here, by replacing their kernels."""

import warnings
from typing import Any

import torch
import torch.nn.attention.varlen  # It defines its op.
from torch import Tensor

from atomattn import attention, attention_backward, sharding
from atomattn.compat import flash_cache, flash_shared, sdpa
from atomattn.compat.cache_arguments import Scores, plan_options

__all__ = ["Registration", "register"]


class Registration:
    """What `register` returns. `remove()`, or the end of a `with` block, gives torch its own kernels back."""

    def __init__(self) -> None:
        self.libraries = {name: torch.library.Library(name, "IMPL") for name in _KERNELS}  # type: ignore[no-untyped-call]

    def remove(self) -> None:
        for device_type in [name for name, active in _active.items() if active is self]:
            del _active[device_type]
            for library in self.libraries.values():
                library._destroy()  # type: ignore[no-untyped-call]

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


# torch removes a library's kernels with its last reference.
_active: dict[str, Registration] = {}


def register(device_type: str = "cuda") -> Registration:
    """Routes the calls on one type of device, in the whole process. A second call returns the same registration."""
    if device_type not in ("cuda", "cpu"):
        raise ValueError(f"device_type must be 'cuda' or 'cpu', not {device_type!r}")
    if device_type in _active:
        return _active[device_type]
    registration, key = Registration(), device_type.upper()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for namespace, library in registration.libraries.items():
            for name, kernel in _KERNELS[namespace].items():
                if hasattr(getattr(torch.ops, namespace), name):
                    library.impl(name, kernel, key)  # type: ignore[no-untyped-call]
                if kernel in (_sdpa, _varlen):  # They bring their own gradients.
                    library.impl(name, kernel, f"Autograd{key}")  # type: ignore[no-untyped-call]
    _active[device_type] = registration
    return registration


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if type(query) is Tensor or not (sharding.is_sharded(query) and _is_in_context_parallel(query)):
        return sdpa.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if attn_mask is not None:
        raise ValueError("attn_mask must be None under context_parallel")
    # torch runs its ring around this op, since only torch knows how it has shuffled the sequence.
    results = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)
    return results[0]  # type: ignore[no-any-return]


def _varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Any,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: list[int] | None = None,
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    backend: int | None = None,  # torch's choice among its own kernels
    return_lse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The last result is the state of a dropout that `varlen_attn` does not have."""
    options = {"causal": is_causal, "window": tuple(window_size or (-1, -1)), "scale": scale}
    out, lse = _packed((query, key, value), (cu_seq_q, cu_seq_k), seqused_k, block_table, num_splits, options)
    return _like(query, out), lse, query.new_empty(2, dtype=torch.uint64)


def _varlen_into(out: Tensor, *arguments: Any) -> Tensor:
    result, lse, _ = _varlen(*arguments)
    out.copy_(result)
    return lse


def _packed(
    tensors: tuple[Tensor, Tensor, Tensor],
    offsets: tuple[Tensor, Tensor],
    seqused_k: Tensor | None,
    table: Tensor | None,
    num_splits: int | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    if table is None:
        return flash_shared.packed(*tensors, *flash_shared.used_parts(*offsets, None, seqused_k), True, **options)
    planning = plan_options(options["causal"], options["window"], None, num_splits or 0)
    scores, dropout_p = Scores(options["scale"], None, options.get("alibi_slopes")), options.get("dropout_p", 0.0)
    return flash_cache.attend_packed(tensors, offsets, seqused_k, table, planning, scores, True, dropout_p=dropout_p)


def _is_in_context_parallel(query: Any) -> bool:
    return torch.ops.aten._scaled_dot_product_flash_attention.default in query._op_dispatcher._custom_op_handlers


def _new_random_state(query: Tensor, dropout_p: float, return_debug_mask: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The last results of torch's ops: a state whose first word is the seed of dropout, and two unused tensors."""
    if return_debug_mask:
        raise ValueError("return_debug_mask must be False: the dropped weights are never stored")
    state = query.new_empty(2, dtype=torch.uint64)
    if dropout_p:
        state.view(torch.int64).random_()
    return state, query.new_empty((), dtype=torch.uint64), query.new_empty(0)


def _dropout(dropout_p: float, state: Tensor) -> dict[str, Any]:
    return {"dropout_p": dropout_p, "dropout_seed": state.view(torch.int64)[:1]} if dropout_p else {}


def _window(left: int | None, right: int | None) -> tuple[int, int]:
    return -1 if left is None else left, -1 if right is None else right


def _like(model: Tensor, result: Tensor) -> Tensor:
    """Compiled code expects the strides that torch's own ops give their results."""
    if result.stride() == model.stride() or result.shape != model.shape:
        return result
    target = torch.empty_like(model)
    return result if result.stride() == target.stride() else target.copy_(result)


def _dense_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    state = _new_random_state(query, dropout_p, return_debug_mask)
    out, lse = attention(
        query, key, value, causal=is_causal, scale=scale, return_lse=True, **_dropout(dropout_p, state[0])
    )
    return _like(query, out), lse, None, None, query.shape[2], key.shape[2], *state


def _dense_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    tensors, (dropout_p, is_causal, state) = arguments[:6], arguments[10:13]
    gradients = attention_backward(*tensors, causal=is_causal, scale=scale, **_dropout(dropout_p, state))
    return tuple(map(_like, tensors[1:4], gradients))


def _flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Any,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    state = _new_random_state(query, dropout_p, return_debug_mask)
    window, slopes = _window(window_size_left, window_size_right), flash_shared.by_head("alibi_slopes", alibi_slopes)
    options: dict[str, Any] = {"causal": is_causal, "window": window, "scale": scale, "alibi_slopes": slopes}
    options |= _dropout(dropout_p, state[0])
    if cum_seq_q is not None:
        out, lse = _packed((query, key, value), (cum_seq_q, cum_seq_k), seqused_k, block_table, num_splits, options)
    elif seqused_k is None and block_table is None:
        out, lse = flash_shared.dense(query, key, value, True, **options)
    else:
        raise ValueError("seqused_k and block_table must be None for dense tensors")
    return _like(query, out), lse, *state


def _flash_backward(
    *arguments: Any,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
) -> tuple[Tensor, ...]:
    tensors, (lse, cum_seq_q, cum_seq_k), (dropout_p, is_causal, state) = (
        arguments[:5],
        arguments[5:8],
        arguments[10:13],
    )
    options = {"causal": is_causal, "window": _window(window_size_left, window_size_right), "scale": scale}
    options |= {"cu_seqlens_q": cum_seq_q, "cu_seqlens_k": cum_seq_k, **_dropout(dropout_p, state)}

    def swap(x: Tensor) -> Tensor:
        return x.transpose(1, 2) if cum_seq_q is None else x

    grad_out, query, key, value, out = map(swap, tensors)
    gradients = attention_backward(grad_out, query, key, value, out, lse, grad_lse=grad_logsumexp, **options)
    return tuple(map(_like, tensors[1:4], map(swap, gradients)))


_KERNELS: dict[str, dict[str, Any]] = {
    "aten": {
        "scaled_dot_product_attention": _sdpa,
        "_scaled_dot_product_flash_attention": _dense_forward,
        "_scaled_dot_product_flash_attention_backward": _dense_backward,
        "_flash_attention_forward": _flash_forward,
        "_flash_attention_backward": _flash_backward,
    },
    "torch_attn": {"_varlen_attn": _varlen, "_varlen_attn_out": _varlen_into},  # torch 2.11 lacks the second
}
