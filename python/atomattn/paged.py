"""Plans for attention on a paged KV cache, which are made once a step."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from atomattn import _C, checks, explain, layouts, planning, tracing
from atomattn.backends import choice, devices
from atomattn.paged_checks import check_batch, check_metadata, check_options
from atomattn.params import PlanSpec, paged_batch


class Plan:
    """One step's atoms, and the scratch memory to run them. Made by `plan`; serves one stream at a time."""

    def __init__(self, spec: PlanSpec, device: torch.device, backend: str | None) -> None:
        # Unless a backend is named, each call's dtype has a say too.
        self.spec, self.device, self.named_backend = spec, device, backend
        self.backend = _expected_backend(spec, device, backend)
        # The spec as the ops take it. A list of symbolic ints cannot hold a bool.
        self.spec_fields = tuple(map(int, spec[1:]))
        self.workspace = planning.new_workspace(spec, _home(device, self.backend))

    def update(
        self,
        cu_seqlens_q: Tensor,
        kv_lens: Tensor,
        block_table: Tensor,
        *,
        spans: Tensor | None = None,
        tree_mask: Tensor | None = None,
    ) -> None:
        """Plans another batch, of as many requests and table columns as the first or fewer.

        It copies what it needs, allocates nothing and does not wait for the GPU. Graphs captured earlier see it.
        `spans` and `tree_mask` hold for this batch only, and need a plan that was made with them.
        """
        self._update(False, cu_seqlens_q, kv_lens, block_table, spans, tree_mask)

    def update_if_changed(self, cu_seqlens_q: Tensor, kv_lens: Tensor, block_table: Tensor) -> None:
        """Like `update`, for callers who cannot know whether the batch is new.

        It always copies the table. The GPU then keeps the atoms if the lengths are the same and no pages are shared.
        """
        self._update(True, cu_seqlens_q, kv_lens, block_table, None, None)

    def summary(self) -> str:
        """Counts the atoms. Waits for the GPU."""
        return explain.summary(planning.read_chains(self.spec, self.workspace))

    def explain(self) -> str:
        """Describes the atoms, and draws the timeline that the cost model expects. Waits for the GPU."""
        params, chains = planning.params_of(self.spec, self.workspace), planning.read_chains(self.spec, self.workspace)
        return explain.explain(params, chains, planning.read_num_ctas(self.workspace))

    def _update(self, may_repeat: bool, *metadata: Any) -> None:
        if tracing.is_traced(*metadata):
            check_metadata(self.spec, self.device, *metadata)
            torch.ops.atomattn.update_plan(self.workspace, self.spec_fields, may_repeat, *metadata)
        else:
            _run_planner(self.workspace, self.spec, self.device, may_repeat, metadata)


def plan(
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    block_table: Tensor,
    *,
    max_tokens: int,
    heads_q: int,
    heads_kv: int,
    head_dim: int,
    page_size: int,
    head_dim_v: int | None = None,
    kv_dtype: torch.dtype | None = None,
    causal: bool = True,
    window: Sequence[int] | None = None,
    chunk: int | None = None,
    spans: Tensor | None = None,
    tree_mask: Tensor | None = None,
    share_prefixes: bool = True,
    batch_invariant: bool = False,
    sm_margin: int = 0,
    backend: str | None = None,
) -> Plan:
    """Cuts a batch into atoms, on the device that holds its metadata.

    Request i owns the tokens `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`, which are the last of its `kv_lens[i]`
    keys, and `block_table[i]` lists its pages. `max_tokens` and the shapes of the table and of `tree_mask` set the
    plan's capacity. Leading pages that requests have in common are read once for all of them, where that pays.
    """
    device = checks.integers("cu_seqlens_q", cu_seqlens_q, "batch + 1").device
    spec = check_options(
        *check_batch(cu_seqlens_q, kv_lens, block_table, device),
        device,
        max_tokens=max_tokens,
        heads_q=heads_q,
        heads_kv=heads_kv,
        head_dim=head_dim,
        page_size=page_size,
        head_dim_v=head_dim_v,
        kv_dtype=kv_dtype,
        causal=causal,
        window=window,
        chunk=chunk,
        spans=spans,
        tree_mask=tree_mask,
        share_prefixes=share_prefixes,
        batch_invariant=batch_invariant,
        sm_margin=sm_margin,
    )
    made = Plan(spec, device, backend)
    made.update(cu_seqlens_q, kv_lens, block_table, spans=spans, tree_mask=tree_mask)
    return made


def plan_bytes(max_requests: int, max_columns: int, device: torch.device | str, **options: Any) -> int:
    """The memory that `plan` would take for a table of this shape and the same keywords. It allocates none."""
    device = torch.device(device)
    arguments = inspect.signature(plan).bind(None, None, None, **options)
    arguments.apply_defaults()
    keywords = arguments.kwargs
    backend = keywords.pop("backend")
    spec = check_options(max_requests, max_columns, device, **keywords)
    return planning.workspace_bytes(spec, _home(device, _expected_backend(spec, device, backend)))


def spec_of(fields: Sequence[int]) -> PlanSpec:
    return PlanSpec._make(("table", *fields))


def _home(device: torch.device, backend: str) -> torch.device:
    """Where the planner runs."""
    return device if backend != "torch" and devices.backend_of(device) == "cute" else torch.device("cpu")


def _expected_backend(spec: PlanSpec, device: torch.device, backend: str | None) -> str:
    dtype = torch.float32 if spec.kv_element_bytes == 4 else None
    return choice.select(device, dtype, (spec.head_dim, spec.head_dim_v), backend).backend


@layouts.by_layout
def _describe(options: tuple[PlanSpec, torch.device, bool], *metadata: Any) -> tuple[_C.PlanParams, _C.Batch]:
    spec, device, may_repeat = options
    check_metadata(spec, device, *metadata)
    batch = paged_batch(*metadata)
    batch.may_repeat = may_repeat
    return planning.params_at(spec, device, 0), batch


def _run_planner(
    workspace: Tensor, spec: PlanSpec, device: torch.device, may_repeat: bool, metadata: Sequence[Tensor | None]
) -> None:
    index = workspace.get_device()
    if index < 0 and device.type != "cpu":
        check_metadata(spec, device, *metadata)
        device, metadata = workspace.device, [None if x is None else x.cpu() for x in metadata]
    params, batch = _describe((spec, device, may_repeat), *metadata)
    addresses = [0 if x is None else x.data_ptr() for x in (workspace, *metadata)]
    _C.update_plan(params, batch, addresses, index, 0 if index < 0 else torch._C._cuda_getCurrentRawStream(index))


@tracing.op(
    "update_plan(Tensor(a!) workspace, SymInt[] spec, bool may_repeat, Tensor cu_seqlens_q, Tensor kv_lens, "
    "Tensor block_table, Tensor? spans, Tensor? tree_mask) -> ()"
)
def _update(workspace: Tensor, spec: Sequence[int], may_repeat: bool, *metadata: Any) -> None:
    _run_planner(workspace, spec_of(spec), metadata[0].device, may_repeat, metadata)
