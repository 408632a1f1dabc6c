"""Registered torch ops. A call goes through its op only where torch needs to see it, since that costs host time."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

library = torch.library.Library("atomattn", "DEF")  # type: ignore[no-untyped-call]


def is_traced(*arguments: object) -> bool:
    """Whether a compiler, a dispatch mode, a `torch.func` transform or a tensor subclass watches this call.

    It needs every tensor that a kernel reads: a subclass, such as a collective's result, may have no address.
    """
    if is_dynamo_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return True
    for x in arguments:
        if x is not None and type(x) is not Tensor and isinstance(x, Tensor) and type(x) is not torch.nn.Parameter:
            return True
    return False


def refuse_tangents(*tensors: object) -> None:
    """A kernel would drop them in silence."""
    if forward_ad._current_level >= 0 and any(map(_has_tangent, tensors)):
        raise ValueError("forward-mode differentiation is not supported: pass no dual tensors, and use backward")


def _has_tangent(x: object) -> bool:
    return isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None  # type: ignore[no-untyped-call]


def op(
    schema: str, fake: Callable[..., Any] = lambda *_: None, *, differentiable: bool = False
) -> Callable[[Implementation], Implementation]:
    """Registers a function as `torch.ops.atomattn.<name>`. The default fake suits one that returns nothing.

    Autograd passes the op by, unless it is `differentiable`, in which case the caller registers its gradients.
    """

    def register(implementation: Implementation) -> Implementation:
        name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
        library.impl(name, implementation, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"atomattn::{name}", fake, lib=library)
        if not differentiable:
            library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # type: ignore[no-untyped-call]
        return implementation

    return register
