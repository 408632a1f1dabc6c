"""Wraps a backend so that each of its launches is labelled for torch's profiler, and its work is counted."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atomattn import planning
from atomattn.backends import Offsets, torch_dense
from atomattn.backends.choice import Implementation
from atomattn.params import Band, PlanSpec


class Work(NamedTuple):
    q: Tensor
    flops: int
    traffic: int  # bytes, if each tensor is read or written once
    given_results: int = 0  # bytes that were allocated before the launch


class Launch(NamedTuple):
    label: str
    kind: str
    backend: str
    shape: tuple[int, ...]
    device: torch.device
    flops: int
    traffic: int
    given_results: int


class Recorder:
    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self._numbers = itertools.count()

    def wrap(self, backend: str, implementation: Implementation) -> Implementation:
        counters = {"forward": _count_forward, "backward": _count_backward, "paged": _count_paged}
        pairs = zip(counters.items(), implementation, strict=True)
        return Implementation._make(self._recorded(backend, *counter, prepare) for counter, prepare in pairs)

    def _recorded(self, backend: str, kind: str, count: Any, prepare: Callable[..., Any]) -> Callable[..., Any]:
        def prepare_recorded(band_or_spec: Band | PlanSpec, *layout: object) -> Callable[..., Any]:
            launch = prepare(band_or_spec, *layout)

            def launch_recorded(*arguments: object) -> object:
                if not _is_watched():
                    return launch(*arguments)
                with torch.profiler.record_function(label := f"atomattn {kind} {next(self._numbers)}"):
                    result = launch(*arguments)
                q, *work = count(band_or_spec, *arguments)
                self.launches.append(Launch(label, kind, backend, tuple(q.shape), q.device, *work))
                return result

            return launch_recorded

        return prepare_recorded


def _is_watched() -> bool:
    """The profiler sees neither other threads nor a graph's capture."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
    return torch._C._autograd._profiler_enabled() and not is_capturing


def _bytes(*tensors: Tensor | None) -> int:
    return sum(x.nbytes for x in tensors if x is not None)


def _count_forward(
    band: Band, q: Tensor, k: Tensor, v: Tensor, offsets: Offsets, out: Tensor, lse: Tensor | None, *_: object
) -> Work:
    flops = 2 * torch_dense.count_pairs(band, q, k, offsets) * (q.shape[-1] + v.shape[-1])
    return Work(q, flops, _bytes(q, k, v, out, lse), _bytes(out, lse))


def _count_backward(
    band: Band, tensors: tuple[Tensor, ...], lse: Tensor, _: object, offsets: Offsets, *__: object
) -> Work:
    """Five products, as is the custom, however many a backend computes."""
    q, k, v = tensors[1:4]
    flops = 2 * torch_dense.count_pairs(band, q, k, offsets) * (3 * q.shape[-1] + 2 * v.shape[-1])
    return Work(q, flops, _bytes(*tensors, lse, q, k, v))


def _count_paged(
    spec: PlanSpec, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, workspace: Tensor, *_: object
) -> Work:
    atoms = [atom for chain in planning.read_chains(spec, workspace) for atom in chain]
    pairs, keys, read = 0, 0, dict[tuple[int, int], int]()
    for atom in sorted(atoms, key=lambda atom: atom.key_begin):
        pairs += atom.num_rows * (atom.key_end - atom.key_begin)
        # The row tiles of a request read the same keys.
        stream = atom.request.first_page, atom.kv_head
        begin = max(atom.key_begin, read.get(stream, 0))
        read[stream] = max(begin, atom.key_end)
        keys += read[stream] - begin
    width = spec.head_dim + spec.head_dim_v
    return Work(q, 2 * pairs * width, keys * width * k.itemsize + _bytes(q, out, lse), _bytes(out, lse))
