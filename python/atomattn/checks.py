"""Argument checks. Each error names the argument, the property at fault and what it should be."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

MAX_HEAD_DIM = 512
MAX_HEADS = 2**15 - 1
MAX_LENGTH = 2**30 - 1

Window = tuple[int, int]
Given = ParamSpec("Given")
Checked = TypeVar("Checked")


def remembered(check: Callable[Given, Checked]) -> Callable[Given, Checked]:
    """Checks each combination of positional options once, unless one of them can change in place."""

    @functools.lru_cache(maxsize=256, typed=True)
    def check_constants(*options: Any) -> Checked:
        if not _is_constant(options):
            raise TypeError
        return check(*options)  # type: ignore[call-arg]

    def find(*options: Given.args, **named: Given.kwargs) -> Checked:
        if not (named or is_dynamo_compiling()):
            try:
                return check_constants(*options)
            except TypeError:
                pass  # An option is a tensor or a list, or has a wrong type that the check names again.
        return check(*options, **named)

    return find


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else isinstance(value, int | float | str | None)


def tensor(name: str, value: object, *dims: str, device: torch.device | None = None) -> Tensor:
    """Checks that `value` is a tensor with the named dimensions, on `device` if one is given."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dim() != len(dims):
        raise ValueError(f"{name} must have the shape [{', '.join(dims)}], not {list(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on the device {device}, not {value.device}")
    return value


def integers(name: str, value: object, *dims: str, device: torch.device | None = None) -> Tensor:
    checked = tensor(name, value, *dims, device=device)
    if checked.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must have the dtype int32 or int64, not {checked.dtype}")
    return checked


def like(name: str, value: object, model: Tensor, **sizes: int | None) -> Tensor:
    """Checks for the dtype and device of `model`, and for each named size that is not None."""
    checked = tensor(name, value, *sizes, device=model.device)
    if checked.dtype != model.dtype:
        remark = " (FP8 is only for the caches of paged_attention)" if is_fp8(checked.dtype) else ""
        raise TypeError(f"{name} must have the dtype {model.dtype}, not {checked.dtype}{remark}")
    for (dim, expected), actual in zip(sizes.items(), checked.shape, strict=True):
        if expected is not None and actual != expected:
            raise ValueError(f"{name} must have {dim.replace('_', ' ')} = {expected}, not {actual}")
    return checked


def caches(
    q: Tensor, k: tuple[str, Tensor], v: tuple[str, Tensor], page_size: int, heads: int, head_dim_v: int | None
) -> None:
    """Checks a named pair of paged caches against q."""
    pages = like(*k, q, pages=None, page_size=page_size, heads=heads, head_size=q.shape[-1]).shape[0]
    whole(f"{k[0]}'s pages", pages, 0, 2**31 - 1)
    like(*v, q, pages=pages, page_size=page_size, heads=heads, head_size=head_dim_v)


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def is_expanded(value: Tensor) -> bool:
    strides = value.stride()
    return 0 in strides and any(stride == 0 and size > 1 for size, stride in zip(value.shape, strides, strict=True))


def writable(name: str, value: Tensor) -> None:
    if is_expanded(value) and value.numel():
        raise ValueError(f"{name} is written to, so it must not be an expanded view")


def whole(name: str, value: object, least: int, most: int | None = MAX_LENGTH) -> int:
    try:
        # Taking the index of a symbolic int would tie a compiled graph to its value.
        number: int = value if isinstance(value, (int, torch.SymInt)) else operator.index(value)  # type: ignore[arg-type, assignment]
    except TypeError:
        raise TypeError(f"{name} must be an int, not {type(value).__name__}") from None
    if number < least or (most is not None and number > most):
        raise ValueError(f"{name} must be at least {least}{f' and at most {most}' if most else ''}, not {number}")
    return number


def flag(name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, Tensor) or value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def head_size(name: str, value: object) -> int:
    size = whole(name, value, 1)
    if size == 576:
        raise ValueError(f"{name} is 576, but MLA decode is not supported: a head size must be at most {MAX_HEAD_DIM}")
    if size > MAX_HEAD_DIM:
        raise ValueError(f"{name} must be a head size of at most {MAX_HEAD_DIM}, not {size}")
    return size


def head_ratio(heads_q: int, heads_kv: int, names: tuple[str, str] = ("heads_q", "heads_kv")) -> None:
    if heads_q < 1 or heads_kv < 1 or heads_q % heads_kv:
        raise ValueError(f"{names[0]} ({heads_q}) must be a positive multiple of {names[1]} ({heads_kv})")


def window(value: Sequence[int] | None) -> Window:
    """The window as (left, right), with -1 for an open side."""
    if value is None:
        return -1, -1
    if not isinstance(value, (tuple, Sequence)) or len(value) != 2:  # Asking for a tuple is faster.
        raise TypeError(f"window must be a pair (left, right), not {value!r}; a model's window of W is (W - 1, 0)")
    left, right = whole("window's left side", value[0], -1, None), whole("window's right side", value[1], -1, None)
    # No key is further than this from a query.
    return min(left, 2 * MAX_LENGTH), min(right, 2 * MAX_LENGTH)


def chunk(value: int | None) -> int:
    """The chunk's size, with 0 for none."""
    return 0 if value is None else min(whole("chunk", value, 1, None), 2 * MAX_LENGTH)


def real(name: str, value: float) -> float:
    try:
        finite = math.isfinite(value)
    except TypeError:
        raise TypeError(f"{name} must be a float, not {type(value).__name__}") from None
    if not finite:
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def softcap(value: float | None) -> float:
    """The cap, with 0 for none."""
    if (cap := 0.0 if value is None else real("softcap", value)) < 0:
        raise ValueError(f"softcap must be positive, or 0 or None for no cap, not {cap}")
    return cap


def scale(name: str, value: float | None, head_dim: int) -> float:
    return float(head_dim**-0.5) if value is None else real(name, value)
