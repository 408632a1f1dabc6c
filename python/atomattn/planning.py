"""Running the planner. A plan is a spec and one workspace, which lies on the GPU unless the backend is torch."""

import functools
import threading

import torch
from torch import Tensor

from atomattn import _C, checks
from atomattn.params.plan import PlanSpec, plan_params

_MAX_ATOMS = 2**27


def check_limits(spec: PlanSpec) -> None:
    checks.whole("the number of KV heads", spec.heads_kv, 1, checks.MAX_HEADS)
    checks.whole("max_tokens times the number of query heads", spec.max_tokens * spec.heads_q, 0)
    checks.whole(
        "the number of requests times the number of KV heads", spec.max_requests * spec.heads_kv, 0, _MAX_ATOMS
    )


@functools.lru_cache(maxsize=2048)
def _unplaced(spec: PlanSpec, device: torch.device) -> tuple[_C.PlanParams, int]:
    params = plan_params(spec, device)
    return params, _C.Workspace(params).bytes


def workspace_bytes(spec: PlanSpec, device: torch.device) -> int:
    return _unplaced(spec, device)[1]


def new_workspace(spec: PlanSpec, device: torch.device) -> Tensor:
    return torch.empty(workspace_bytes(spec, device), dtype=torch.uint8, device=device)


@functools.lru_cache(maxsize=2048)
def placed(params: _C.PlanParams, address: int) -> _C.PlanParams:
    """A copy for the workspace at this address. Callers share it, and must not change it."""
    copy = _C.PlanParams(params)
    copy.workspace = address
    return copy


def params_at(spec: PlanSpec, device: torch.device, address: int) -> _C.PlanParams:
    return placed(_unplaced(spec, device)[0], address)


def params_of(spec: PlanSpec, workspace: Tensor) -> _C.PlanParams:
    return params_at(spec, workspace.device, workspace.data_ptr())


def fill(spec: PlanSpec, workspace: Tensor, batch: _C.Batch) -> None:
    """Plans a batch whose metadata lies on the workspace's device."""
    run(params_of(spec, workspace), batch, workspace.get_device())


def run(params: _C.PlanParams, batch: _C.Batch, device: int) -> None:
    """The device -1 is the host."""
    if device < 0:
        _C.plan_on_host(params, batch)
    else:
        _C.plan_on_device(params, batch, device, torch._C._cuda_getCurrentRawStream(device))


def queue_of(tensor: Tensor) -> tuple[int, ...]:
    """Calls with the same result run one after another, so they can share a plan.

    Each capture has plans of its own: they lie in the graph's memory, which others may use between its replays.
    """
    if (device := tensor.get_device()) < 0:
        return (threading.get_ident(),)
    stream = torch._C._cuda_getCurrentRawStream(device)
    return threading.get_ident(), stream, _C.capture_id(device, stream)


def read_chains(spec: PlanSpec, workspace: Tensor) -> list[list[_C.Atom]]:
    """The runs of atoms that CTAs start with or draw, in that order. Waits for the GPU."""
    layout = _C.Workspace(params_of(spec, workspace))
    start = workspace[: layout.covered - layout.schedule].cpu()
    return _C.read_chains(start.data_ptr(), start.data_ptr() + layout.atoms - layout.schedule)  # type: ignore[no-any-return]


def read_num_ctas(workspace: Tensor) -> int:
    """The number of chains that start the launch. Waits for the GPU."""
    start = workspace[:256].cpu()
    return int(_C.Schedule(start.data_ptr()).num_ctas)
