"""Plans for attention on a paged KV cache, which are made once a step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from atomattn import backends, checks, planning, tracing
from atomattn.backends import choice
from atomattn.params import PlanSpec, paged_batch


class Plan:
    """One step's atoms, and the scratch memory to run them. Made by `plan`; serves one stream at a time."""

    def __init__(self, spec: PlanSpec, device: torch.device, backend: str) -> None:
        self.spec, self.device, self.backend = spec, device, backend
        # The spec as the ops take it. A list of symbolic ints cannot hold a bool.
        self.spec_fields = tuple(map(int, spec[1:]))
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
        update(self.workspace, self.spec_fields, cu_seqlens_q, kv_lens, block_table)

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
    selection = choice.select(device, None, (spec.head_dim, spec.head_dim_v), backends.choose(device, backend))
    made = Plan(spec, device, selection.backend)
    made.update(cu_seqlens_q, kv_lens, block_table)
    return made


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


@tracing.op(
    "update_plan(Tensor(a!) workspace, SymInt[] spec, Tensor cu_seqlens_q, Tensor kv_lens, Tensor block_table) -> ()"
)
def _update(workspace: Tensor, spec: Sequence[int], *metadata: Tensor) -> None:
    if not workspace.is_cuda:
        metadata = tuple(x.cpu() for x in metadata)
    planning.fill(spec_of(spec), workspace, paged_batch(*metadata))


def spec_of(fields: Sequence[int]) -> PlanSpec:
    return PlanSpec._make(("table", *fields))
