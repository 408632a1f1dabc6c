"""The one place where the backend of an attention call is chosen."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from atomattn import checks, layouts
from atomattn.backends import Attend, Differentiate, RunPlan, cute, devices, torch_dense, torch_plan
from atomattn.backends.triton.blocks import parse_overrides
from atomattn.params.plan import MAX_CUTE_HEAD_DIM

Goal = Literal["speed", "memory", "precision"]

_DTYPES = {
    "cute": (torch.float16, torch.bfloat16),
    "triton": (torch.float16, torch.bfloat16, torch.float32),
    "torch": (torch.float16, torch.bfloat16, torch.float32, torch.float64),
}

# For each goal, the backends from the best on, with what speaks for them.
_RANKINGS = {
    "speed": {
        "cute": "its kernels are the fastest",
        "triton": "it is the fastest for these inputs",
        "torch": "it is the only one for these inputs",
    },
    "memory": {
        "triton": "it copies no 16-bit view and keeps no float32 sum of dq",
        "cute": "it takes the least memory for these inputs",
        "torch": "it is the only one for these inputs",
    },
    "precision": {"torch": "it keeps the weights and their gradients in float32 or wider"},
}


class Selection(NamedTuple):
    backend: str  # what the calls take as `backend`
    reason: str
    passed_over: dict[str, str]  # why not, for each other backend


class Implementation(NamedTuple):
    prepare_attention: Callable[..., Attend]
    prepare_backward: Callable[..., Differentiate]
    prepare_plan: Callable[..., RunPlan]


Wrapper = Callable[[str, Implementation], Implementation]
_wrappers: list[Wrapper] = []


def select_backend(
    q: Tensor, k: Tensor, v: Tensor, *, optimize: Goal = "speed", backend: str | None = None
) -> Selection:
    """The backend for these tensors, in any layout, with the reasons. Every backend takes every option.

    For speed, this is what a call with `backend=None` runs. For another goal, pass the choice to the call.
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor) or x.dim() not in (3, 4):
            raise TypeError(f"{name} must be a tensor with 3 or 4 dimensions")
    return select(q.device, q.dtype, head_sizes(q, v, backend), backend, optimize)


def head_sizes(q: Tensor, v: Tensor, backend: str | None) -> tuple[int, int]:
    """Checks them. Only the torch backend has no tiles that a head must fit."""
    check = functools.partial(checks.whole, least=1) if backend == "torch" else checks.head_size
    return check("q's head size", q.shape[-1]), check("v's head size", v.shape[-1])


def select(
    device: torch.device,
    dtype: torch.dtype | None,
    head_dims: tuple[int, int],
    backend: str | None = None,
    optimize: Goal = "speed",
) -> Selection:
    """Raises if no backend serves, or the named one does not. A plan, which knows no dtype, passes None."""
    if optimize not in _RANKINGS:
        raise ValueError(f"optimize must be one of {', '.join(_RANKINGS)}, not {optimize!r}")
    ranking, obstacles = _RANKINGS[optimize], {name: _obstacle(name, device, dtype, head_dims) for name in _DTYPES}
    if backend is not None:
        name, reason = name_of(backend), "it was asked for"
        if (obstacle := obstacles[name]) is not None:
            raise type(obstacle)(f"backend is {name!r}, but {obstacle}")
        outranked = f"{name} was asked for"
    else:
        if device.type != "cpu" and optimize != "precision":
            obstacles["torch"] = obstacles["torch"] or ValueError(
                "it is slow and waits for the GPU, so it must be named"
            )
        if device.type == "cpu":
            obstacles["triton"] = obstacles["triton"] or ValueError("its interpreter is slow, so it must be named")
        able = [name for name in ranking if obstacles[name] is None]
        if not able:
            reasons = "; ".join(f"{name}: {obstacle}" for name, obstacle in obstacles.items())
            kind = TypeError if dtype is not None and dtype not in _DTYPES["triton"] else ValueError
            raise kind(f"no backend serves this call by default ({reasons})")
        name, reason, outranked = able[0], ranking[able[0]], f"{able[0]} is better for {optimize}"
    if name == "cute":
        devices.backend_of(device)
    passed_over = {other: str(obstacle or outranked) for other, obstacle in obstacles.items() if other != name}
    return Selection(backend or name, reason, passed_over)


def name_of(backend: str) -> str:
    """A backend without its settings, which are checked."""
    if isinstance(backend, str) and backend.startswith("triton:"):
        parse_overrides(backend)
        return "triton"
    if not isinstance(backend, str) or backend not in _DTYPES:
        raise ValueError(f"backend must be one of {', '.join(_DTYPES)} or None, not {backend!r}")
    return backend


def implementation(backend: str) -> Implementation:
    found = _load(backend)
    for wrap in _wrappers:
        found = wrap(name_of(backend), found)
    return found


@contextlib.contextmanager
def wrapped_by(wrap: Wrapper) -> Iterator[None]:
    """Inside, calls run what `wrap` makes of each backend. They are prepared anew, so this costs nothing outside."""
    _wrappers.append(wrap)
    layouts.forget_layouts()
    try:
        yield
    finally:
        _wrappers.remove(wrap)
        layouts.forget_layouts()


def mask_gradient(q: Tensor, backend: str | None) -> Callable[..., Tensor]:
    """What finds a float mask's gradient. The cute kernels do not, so Triton serves them too if it can."""
    is_torch = backend == "torch" or (backend is None and not q.is_cuda)
    if is_torch or _obstacle("triton", q.device, q.dtype, (0, 0)):
        return torch_dense.mask_gradient
    from atomattn.backends.triton.mask_gradient import mask_gradient

    return mask_gradient


def suits_cute(q: Tensor, v: Tensor) -> bool:
    return q.dtype in _DTYPES["cute"] and all(map(_is_cute_head_size, q.shape[-1:] + v.shape[-1:]))


def _is_cute_head_size(size: int) -> bool:
    return size % 8 == 0 and size <= MAX_CUTE_HEAD_DIM


def _load(backend: str) -> Implementation:
    if backend == "cute":
        return Implementation(cute.prepare_attention, cute.prepare_backward, cute.prepare_plan)
    if backend == "torch":
        return Implementation(torch_dense.prepare_attention, torch_dense.prepare_backward, torch_plan.prepare_plan)
    from atomattn.backends.triton import backward, forward, paged

    functions: tuple[Callable[..., object], ...] = (
        forward.prepare_attention,
        backward.prepare_backward,
        paged.prepare_plan,
    )
    return Implementation._make(functools.partial(prepare, parse_overrides(backend)) for prepare in functions)


def _obstacle(
    name: str, device: torch.device, dtype: torch.dtype | None, head_dims: tuple[int, int]
) -> Exception | None:
    """Why a backend cannot serve these inputs."""
    if name == "triton" and not _has_triton():
        return RuntimeError("Triton is not installed")
    is_interpreted = name == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if name != "torch" and device.type != "cuda" and not is_interpreted:
        return ValueError(f"it needs tensors on a CUDA device, not {device}")
    if dtype is not None and dtype not in _DTYPES[name]:
        remark = " (FP8 is not supported)" if checks.is_fp8(dtype) else ""
        return TypeError(f"q must have the dtype {' or '.join(map(str, _DTYPES[name]))}, not {dtype}{remark}")
    if is_interpreted and dtype == torch.bfloat16:
        return TypeError("its interpreter cannot multiply q of the dtype bfloat16")
    if name == "cute" and not all(map(_is_cute_head_size, head_dims)):
        return ValueError(f"a head size must be a multiple of 8 and at most {MAX_CUTE_HEAD_DIM}, not {head_dims}")
    if name == "triton" and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return RuntimeError("this GPU is older than sm80")
    return None


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
