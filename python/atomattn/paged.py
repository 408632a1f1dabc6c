"""Attention on a paged KV cache: plan once a step, then run once a layer."""

from collections.abc import Sequence
from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from atomattn import backends, checks, layouts, planning, tracing
from atomattn.backends import RunPlan, cute, torch_plan
from atomattn.params import PlanSpec, paged_batch


class Plan:
    """One step's atoms, and the scratch memory to run them. Made by `plan`; serves one stream at a time."""

    def __init__(self, spec: PlanSpec, device: torch.device, backend: str) -> None:
        self.spec, self.device, self.backend = spec, device, backend
        # The spec as the ops take it. A list of symbolic ints cannot hold a bool.
        self._spec_fields = tuple(map(int, spec[1:]))
        self.workspace = planning.new_workspace(spec, device if backend == "cute" else torch.device("cpu"))

    def update(self, cu_seqlens_q: Tensor, kv_lens: Tensor, block_table: Tensor) -> None:
        """Plans another batch, of as many requests and table columns as the first or fewer.

        It copies what it needs, allocates nothing and does not wait for the GPU. Graphs captured earlier see it.
        """
        requests, columns = _check_batch(cu_seqlens_q, kv_lens, block_table, self.device)
        if requests > self.spec.max_requests:
            raise ValueError(
                f"kv_lens has a batch of {requests} requests, but the plan holds at most {self.spec.max_requests}"
            )
        if columns > self.spec.max_columns:
            raise ValueError(f"block_table has {columns} columns, but the plan holds at most {self.spec.max_columns}")
        update = torch.ops.atomattn.update_plan if tracing.is_traced(kv_lens) else _update
        update(self.workspace, self._spec_fields, cu_seqlens_q, kv_lens, block_table)

    def summary(self) -> str:
        """Counts the atoms. Waits for the GPU."""
        atoms = [atom for chain in planning.read_chains(self.spec, self.workspace) for atom in chain]
        narrow, split = sum(atom.is_narrow for atom in atoms), sum(atom.num_parts > 1 for atom in atoms)
        return f"{len(atoms)} atoms: {len(atoms) - narrow} wide and {narrow} narrow; {split} hold a part of their keys"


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
    causal: bool = True,
    window: Sequence[int] | None = None,
    chunk: int | None = None,
    backend: str | None = None,
) -> Plan:
    """Cuts a batch into atoms, on the device that holds its metadata.

    Request i owns the tokens `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`, which are the last of its `kv_lens[i]`
    keys, and `block_table[i]` lists its pages. `max_tokens` and the table's shape set the plan's capacity.
    """
    device = checks.integers("cu_seqlens_q", cu_seqlens_q, "batch + 1").device
    requests, columns = _check_batch(cu_seqlens_q, kv_lens, block_table, device)
    spec = PlanSpec(
        "table",
        checks.whole("the batch of kv_lens", requests, 0),
        checks.whole("max_tokens", max_tokens, 0),
        checks.whole("block_table's columns", columns, 0),
        checks.whole("heads_q", heads_q, 1),
        checks.whole("heads_kv", heads_kv, 1),
        checks.head_size("head_dim", head_dim),
        checks.head_size("head_dim_v", head_dim if head_dim_v is None else head_dim_v),
        checks.whole("page_size", page_size, 1),
        checks.flag("causal", causal),
        *checks.window(window),
        chunk=checks.chunk(chunk),
    )
    checks.head_ratio(spec.heads_q, spec.heads_kv)
    planning.check_limits(spec)
    made = Plan(spec, device, backends.choose(device, backend))
    made.update(cu_seqlens_q, kv_lens, block_table)
    return made


class _Keywords(TypedDict, total=False):
    out: Tensor | None
    scale: float | None


@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    plan: Plan,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[_Keywords],
) -> Tensor: ...
@overload
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, plan: Plan, *, return_lse: Literal[True], **options: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, plan: Plan, *, return_lse: bool, **options: Unpack[_Keywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    plan: Plan,
    *,
    out: Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends q [T, H, D] to the caches [NB, P, Hk, D] and [NB, P, Hk, Dv], outside autograd.

    Returns the output [T, H, Dv], and with `return_lse` also the LSE [H, T]. A token outside every request gets the
    output 0 and the LSE -inf.
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be a Plan from atomattn.plan, not {type(plan).__name__}")
    spec, options = plan.spec, (plan.spec, plan.device, plan.backend)
    launch = None if tracing.is_traced(q) else _launches(options, q, k_cache, v_cache, out)
    if launch is None:
        _check(options, q, k_cache, v_cache, out)

    if out is None:
        out = q.new_empty(q.shape[0], spec.heads_q, spec.head_dim_v)
    elif launch is not None:
        torch.autograd.graph.increment_version(out)
    lse = layouts.empty_lse(q) if return_lse else None
    if launch is None:
        torch.ops.atomattn.paged_attention(q, k_cache, v_cache, out, lse, plan.workspace, plan._spec_fields, scale)
    else:
        launch(q, k_cache, v_cache, out, lse, plan.workspace, checks.scale("scale", scale, spec.head_dim))
    return out if lse is None else (out, lse)


def _check_batch(cu_seqlens_q: Tensor, kv_lens: Tensor, block_table: Tensor, device: torch.device) -> tuple[int, int]:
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


_Options = tuple[PlanSpec, torch.device, str]


def _check(options: _Options, q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor | None) -> None:
    spec, device, backend = options
    backends.check_dtype(backend, "q", checks.tensor("q", q, "tokens", "heads", "head_size", device=device).dtype)
    tokens = checks.like("q", q, q, tokens=None, heads=spec.heads_q, head_size=spec.head_dim).shape[0]
    if tokens > spec.max_tokens:
        raise ValueError(f"q has {tokens} tokens, but the plan's max_tokens is {spec.max_tokens}")
    checks.caches(q, ("k_cache", k_cache), ("v_cache", v_cache), spec.page_size, spec.heads_kv, spec.head_dim_v)
    if out is not None:
        checks.writable("out", checks.like("out", out, q, tokens=tokens, heads=spec.heads_q, head_size=spec.head_dim_v))


@layouts.by_layout
def _launches(options: _Options, q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor | None) -> RunPlan:
    _check(options, q, k_cache, v_cache, out)
    spec, _, backend = options
    if out is None:
        out = torch.empty(q.shape[0], spec.heads_q, spec.head_dim_v, dtype=q.dtype, device="meta")
    prepare = cute.prepare_plan if backend == "cute" else torch_plan.prepare_plan
    return prepare(spec, q, k_cache, v_cache, out)


@tracing.op(
    "update_plan(Tensor(a!) workspace, SymInt[] spec, Tensor cu_seqlens_q, Tensor kv_lens, Tensor block_table) -> ()"
)
def _update(workspace: Tensor, spec: Sequence[int], *metadata: Tensor) -> None:
    if not workspace.is_cuda:
        metadata = tuple(x.cpu() for x in metadata)
    planning.fill(_spec_of(spec), workspace, paged_batch(*metadata))


@tracing.op(
    "paged_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor(a!) out, Tensor(b!)? lse, Tensor(c!) workspace, "
    "SymInt[] spec, float? scale) -> ()"
)
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    workspace: Tensor,
    spec: Sequence[int],
    scale: float | None,
) -> None:
    options = _spec_of(spec), q.device, "cute" if workspace.is_cuda else "torch"
    _launches(options, q, k, v, out)(q, k, v, out, lse, workspace, checks.scale("scale", scale, q.shape[2]))


def _spec_of(fields: Sequence[int]) -> PlanSpec:
    return PlanSpec._make(("table", *fields))
