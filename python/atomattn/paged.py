"""Plans for attention on a paged KV cache, which are made once a step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from atomattn import _C, checks, explain, layouts, planning, tracing
from atomattn.backends import choice, devices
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
        if tracing.is_traced(metadata[1]):
            _check_metadata(self.spec, self.device, *metadata)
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
    spec, backend = _check_options(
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
        backend=backend,
    )
    made = Plan(spec, device, backend)
    made.update(cu_seqlens_q, kv_lens, block_table, spans=spans, tree_mask=tree_mask)
    return made


def plan_bytes(max_requests: int, max_columns: int, device: torch.device | str, **options: Any) -> int:
    """The memory that `plan` would take for a table of this shape and the same keywords. It allocates none."""
    device = torch.device(device)
    spec, backend = _check_options(max_requests, max_columns, device, **options)
    return planning.workspace_bytes(spec, _home(device, _expected_backend(spec, device, backend)))


def spec_of(fields: Sequence[int]) -> PlanSpec:
    return PlanSpec._make(("table", *fields))


def _home(device: torch.device, backend: str) -> torch.device:
    """Where the planner runs."""
    return device if backend != "torch" and devices.backend_of(device) == "cute" else torch.device("cpu")


def _expected_backend(spec: PlanSpec, device: torch.device, backend: str | None) -> str:
    dtype = torch.float32 if spec.kv_element_bytes == 4 else None
    return choice.select(device, dtype, (spec.head_dim, spec.head_dim_v), backend).backend


def _check_options(
    max_requests: int,
    max_columns: int,
    device: torch.device,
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
) -> tuple[PlanSpec, str | None]:
    if kv_dtype is not None and not (isinstance(kv_dtype, torch.dtype) and kv_dtype.is_floating_point):
        raise TypeError(f"kv_dtype must be a floating-point dtype or None, not {kv_dtype!r}")
    tree_size = 0 if tree_mask is None else checks.tensor("tree_mask", tree_mask, "tokens", "nodes").shape[1]
    spec = PlanSpec(
        "table",
        checks.whole("the batch of kv_lens", max_requests, 0),
        checks.whole("max_tokens", max_tokens, 0),
        checks.whole("block_table's columns", max_columns, 0),
        checks.whole("heads_q", heads_q, 1),
        checks.whole("heads_kv", heads_kv, 1),
        checks.head_size("head_dim", head_dim),
        checks.head_size("head_dim_v", head_dim if head_dim_v is None else head_dim_v),
        checks.whole("page_size", page_size, 1),
        checks.flag("causal", causal),
        *checks.window(window),
        chunk=checks.chunk(chunk),
        has_spans=spans is not None,
        tree_size=checks.whole("tree_mask's columns", tree_size, 0),
        shares_prefixes=checks.flag("share_prefixes", share_prefixes),
        batch_invariant=checks.flag("batch_invariant", batch_invariant),
        sm_margin=checks.whole("sm_margin", sm_margin, 0),
        kv_element_bytes=2 if kv_dtype is None else kv_dtype.itemsize,
    )
    if tree_mask is not None and spans is not None:
        raise ValueError("spans must be None with a tree_mask, which decides by itself what the new tokens see")
    if tree_mask is not None and spec.batch_invariant:
        raise ValueError("batch_invariant must be False with a tree_mask, since a node's bits depend on its siblings")
    checks.head_ratio(spec.heads_q, spec.heads_kv)
    planning.check_limits(spec)
    if sm_margin and device.type == "cuda":
        checks.whole("sm_margin", sm_margin, 0, torch.cuda.get_device_properties(device).multi_processor_count - 1)
    return spec, backend


def check_batch(cu_seqlens_q: Tensor, kv_lens: Tensor, block_table: Tensor, device: torch.device) -> tuple[int, int]:
    offsets = checks.integers("cu_seqlens_q", cu_seqlens_q, "batch + 1", device=device).shape[0]
    requests = checks.integers("kv_lens", kv_lens, "batch", device=device).shape[0]
    rows, columns = checks.integers("block_table", block_table, "batch", "columns", device=device).shape
    if offsets != requests + 1:
        raise ValueError(
            f"cu_seqlens_q must have {requests + 1} entries, one more than the batch of kv_lens, not {offsets}"
        )
    if rows != requests:
        raise ValueError(f"block_table must have a row for each of the batch of kv_lens ({requests}), not {rows}")
    return requests, columns


def _check_metadata(spec: PlanSpec, device: torch.device, *metadata: Any) -> None:
    cu_seqlens_q, kv_lens, block_table, spans, tree_mask = metadata
    requests, columns = check_batch(cu_seqlens_q, kv_lens, block_table, device)
    if requests > spec.max_requests:
        raise ValueError(f"kv_lens has a batch of {requests} requests, but the plan holds at most {spec.max_requests}")
    if columns > spec.max_columns:
        raise ValueError(f"block_table has {columns} columns, but the plan holds at most {spec.max_columns}")
    if spans is not None:
        if not spec.has_spans:
            raise ValueError("spans must be None, since the plan was made without them")
        if checks.integers("spans", spans, "tokens", "2", device=device).shape[1] != 2:
            raise ValueError(f"spans must have the shape [tokens, 2], not {list(spans.shape)}")
    if tree_mask is not None:
        if checks.tensor("tree_mask", tree_mask, "tokens", "nodes", device=device).dtype != torch.bool:
            raise TypeError(f"tree_mask must have the dtype bool, not {tree_mask.dtype}")
        if tree_mask.shape[1] > spec.tree_size:
            raise ValueError(f"tree_mask has {tree_mask.shape[1]} columns, but the plan holds at most {spec.tree_size}")


@layouts.by_layout
def _describe(options: tuple[PlanSpec, torch.device, bool], *metadata: Any) -> tuple[_C.PlanParams, _C.Batch]:
    spec, device, may_repeat = options
    _check_metadata(spec, device, *metadata)
    batch = paged_batch(*metadata)
    batch.may_repeat = may_repeat
    return planning.params_at(spec, device, 0), batch


def _run_planner(
    workspace: Tensor, spec: PlanSpec, device: torch.device, may_repeat: bool, metadata: Sequence[Tensor | None]
) -> None:
    index = workspace.get_device()
    if index < 0 and device.type != "cpu":
        _check_metadata(spec, device, *metadata)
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
