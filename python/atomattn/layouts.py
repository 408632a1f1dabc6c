"""Memory layouts: what the kernels can read in place, what results look like, and a cache keyed on them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from atomattn import _C

Prepared = TypeVar("Prepared")

# A model's layers share one layout, which changes with each step's number of tokens.
_MAX_LAYOUTS = 2048

_caches: list[dict[Hashable, Any]] = []


def by_layout(prepare: Callable[..., Prepared]) -> Callable[..., Prepared]:
    """Remembers `prepare(options, *tensors)`, which checks and builds, for each combination of layouts."""
    known: dict[Hashable, Prepared] = {}
    _caches.append(known)

    def find(options: Hashable, *tensors: Any) -> Prepared:
        try:
            key = options, _C.layout_key(tensors)
            return known[key]
        except KeyError:
            pass
        except TypeError:
            return prepare(options, *tensors)  # An argument has the wrong type, and the checks will name it.
        if len(known) >= _MAX_LAYOUTS:
            known.clear()
        known[key] = prepared = prepare(options, *tensors)
        return prepared

    return find


def forget_layouts() -> None:
    for known in _caches:
        known.clear()


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether the strides let a kernel move each row 16 bytes at a time."""
    *outer, (_, last_stride) = zip(tensor.shape, tensor.stride(), strict=True)
    return last_stride == 1 and all(size == 1 or stride * tensor.itemsize % 16 == 0 for size, stride in outer)


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % 16 == 0 and has_aligned_rows(tensor)


def aligned(tensor: Tensor) -> Tensor:
    return tensor if is_aligned(tensor) else tensor.new_empty(tensor.shape).copy_(tensor)


def lse_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def empty_lse(q: Tensor) -> Tensor:
    """[H, T] for packed queries, and [B, H, S] for dense ones."""
    first, heads, *rest = q.shape
    return q.new_empty(*((heads, first) if len(rest) == 1 else (first, heads, rest[0])), dtype=lse_dtype(q))


def lse_as_column(lse: Tensor) -> Tensor:
    """A view of a tensor in the LSE's layout that broadcasts over the output."""
    return (lse.T if lse.dim() == 2 else lse).unsqueeze(-1)


def empty_following(model: Tensor, last_size: int | None = None) -> Tensor:
    """A dense tensor with contiguous rows, whose other dimensions lie in memory in the order of the model's."""
    shape = (*model.shape[:-1], model.shape[-1] if last_size is None else last_size)
    return torch.empty_permuted(shape, _memory_order(model), dtype=model.dtype, device=model.device)


def following(model: Tensor, *, last_size: int | None = None, heads_times: int = 1) -> Tensor:
    """The layout of `empty_following`'s result, as a meta tensor."""
    first, heads, *rest, last = model.shape
    shape = (first, heads * heads_times, *rest, last_size or last)
    return torch.empty_permuted(shape, _memory_order(model), dtype=model.dtype, device="meta")


def allocator(layout: Tensor, device: torch.device) -> Callable[[], Tensor]:
    """What makes tensors with this one's shape, strides and dtype."""
    shape, strides, dtype, index = tuple(layout.shape), layout.stride(), layout.dtype, device.index
    is_cuda = device.type == "cuda"

    def allocate() -> Tensor:
        # The allocator of torch's compiled code takes half the time, but serves only the current GPU.
        if is_cuda and torch._C._cuda_getDevice() == index:
            return _empty_strided_cuda(shape, strides, dtype)  # type: ignore[no-any-return]
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def _memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from the outermost in. The last stays innermost, and an expanded view has no order of its own."""
    strides = tensor.stride()[:-1]
    order: Sequence[int] = range(len(strides))
    if all(stride > 0 for stride in strides):
        order = sorted(order, key=lambda dim: -strides[dim])
    return *order, len(strides)
