"""DeepSpeed's blocked attention call, and a builder of its atoms."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from atomattn import checks, layouts, planning, tracing
from atomattn.backends import RunPlan, Scoring, choice, devices
from atomattn.params import PlanSpec, deepspeed_batch


def flash_attn_by_atoms(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, atoms: Tensor, softmax_scale: float, is_causal: bool
) -> None:
    """Writes into `out` the attention of q, [T, H * D] or [T, H, D], to the caches k and v, [NB, P, Hk, D].

    `atoms` is int32 [n, 8], as DeepSpeed or `build_atoms` makes it. The addresses in it are trusted. Without
    `is_causal`, a row sees all the keys below its atom's `total_extent`. Tokens in no atom get zeros.
    """
    head_dim = checks.tensor("k", k, "pages", "page_size", "heads", "head_size").shape[3]
    head_dim_v = checks.tensor("v", v, "pages", "page_size", "heads", "head_size").shape[3]
    q, out = (
        _split_heads("q", q, checks.head_size("k's head size", head_dim)),
        _split_heads("out", out, checks.head_size("v's head size", head_dim_v)),
    )
    arguments = out, q, k, v, atoms, softmax_scale, checks.flag("is_causal", is_causal)
    if tracing.is_traced(out, q, k, v, atoms):
        torch.ops.atomattn.flash_attn_by_atoms(*arguments)
    else:
        _attend(lambda spec, device: _kept(spec, device, planning.queue_of(q)), *arguments)


def build_atoms(
    q_lens: Sequence[int], kv_lens: Sequence[int], block_table: Tensor, *, page_size: int, tokens_per_atom: int = 128
) -> Tensor:
    """DeepSpeed's atoms for requests packed end to end, on the table's device. `kv_lens` includes the new tokens.

    The atoms hold the addresses of the table's rows, so the table must stay alive for as long as they are used.
    """
    rows, columns = checks.tensor("block_table", block_table, "batch", "columns").shape
    if block_table.dtype != torch.int32:
        raise TypeError(f"block_table must have the dtype int32, since atoms point into it, not {block_table.dtype}")
    if columns > 1 and block_table.stride(1) != 1:
        raise ValueError("block_table must have contiguous rows, since atoms point into it")
    if not len(q_lens) == len(kv_lens) == rows:
        raise ValueError(
            f"q_lens, kv_lens and block_table must have the same batch, not {len(q_lens)}, {len(kv_lens)} and {rows}"
        )
    page_size, step = checks.whole("page_size", page_size, 1), checks.whole("tokens_per_atom", tokens_per_atom, 1)

    addresses, fields, first_token = [], [], 0
    for index, lengths in enumerate(zip(q_lens, kv_lens, strict=True)):
        tokens = checks.whole(f"q_lens[{index}]", lengths[0], 0)
        keys = checks.whole(f"kv_lens[{index}]", lengths[1], -1, min(columns * page_size, checks.MAX_LENGTH))
        for first in range(0, tokens, step):
            count, position = min(step, tokens - first), keys - tokens + first
            extent = max(0, position + count)
            addresses.append(block_table.data_ptr() + 4 * index * block_table.stride(0))
            fields.append((first_token + first, count, -(-extent // page_size), extent, position, 0))
        first_token += tokens

    pointers = torch.tensor(addresses, dtype=torch.int64, device="cpu").view(torch.int32).view(-1, 2)
    atoms = torch.cat([pointers, torch.tensor(fields, dtype=torch.int32, device="cpu").view(-1, 6)], dim=1)
    return atoms.to(block_table.device)


def _split_heads(name: str, tensor: Tensor, head_dim: int) -> Tensor:
    if isinstance(tensor, Tensor) and tensor.dim() == 3:
        return tensor
    tokens, width = checks.tensor(name, tensor, "tokens", "heads * head_size").shape
    if width % head_dim:
        raise ValueError(f"{name} must be as wide as a whole number of heads of size {head_dim}, not {width}")
    return tensor.view(tokens, width // head_dim, head_dim)


@layouts.by_layout
def _launches(causal: bool, out: Tensor, q: Tensor, k: Tensor, v: Tensor, atoms: Tensor) -> tuple[PlanSpec, RunPlan]:
    backend = choice.select(q.device, q.dtype, (k.shape[3], v.shape[3])).backend
    devices.backend_of(q.device)  # The planner is among the kernels.
    _, page_size, heads_kv, head_dim = k.shape
    tokens, heads_q, _ = checks.like("q", q, q, tokens=None, heads=None, head_size=head_dim).shape
    checks.head_ratio(heads_q, heads_kv, ("q's heads", "k's heads"))
    checks.caches(q, ("k", k), ("v", v), checks.whole("k's page size", page_size, 1), heads_kv, v.shape[3])
    checks.writable("out", checks.like("out", out, q, tokens=tokens, heads=heads_q, head_size=v.shape[3]))
    if checks.tensor("atoms", atoms, "atoms", "8", device=q.device).dtype != torch.int32:
        raise TypeError(f"atoms must have the dtype int32, not {atoms.dtype}")
    if atoms.shape[1] != 8:
        raise ValueError(f"atoms must have the shape [atoms, 8], not {list(atoms.shape)}")

    spec = PlanSpec("deepspeed", len(atoms), tokens, 0, heads_q, heads_kv, head_dim, v.shape[3], page_size, causal)
    planning.check_limits(spec)
    prepare = choice.implementation(backend).prepare_plan
    return spec, prepare(spec, q, k, v, out)


class _Planner:
    """A model's layers pass the same atoms, and the GPU keeps a plan for as long as they stay the same."""

    def __init__(self, spec: PlanSpec, device: torch.device) -> None:
        self._spec, self._workspace, self._has_plan = spec, planning.new_workspace(spec, device), False

    def plan(self, atoms: Tensor) -> Tensor:
        """Returns the workspace."""
        if not atoms.is_contiguous() or atoms.data_ptr() % 8:
            atoms = atoms.clone(memory_format=torch.contiguous_format)
        batch = deepspeed_batch(atoms)
        batch.may_repeat = self._has_plan
        planning.fill(self._spec, self._workspace, batch)
        self._has_plan = True
        return self._workspace


# Each holds a plan's scratch memory.
@functools.lru_cache(maxsize=2)
def _kept(spec: PlanSpec, device: torch.device, _queue: tuple[int, ...]) -> _Planner:
    return _Planner(spec, device)


def _attend(
    planner_for: Callable[[PlanSpec, torch.device], _Planner],
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    atoms: Tensor,
    scale: float,
    causal: bool,
) -> None:
    spec, launch = _launches(causal, out, q, k, v, atoms)
    scoring = Scoring(checks.scale("softmax_scale", scale, q.shape[2]))
    launch(q, k, v, out, None, planner_for(spec, q.device).plan(atoms), scoring)
    torch.autograd.graph.increment_version(out)


@tracing.op(
    "flash_attn_by_atoms(Tensor(a!) out, Tensor q, Tensor k, Tensor v, Tensor atoms, float scale, bool causal) -> ()"
)
def _attend_traced(out: Tensor, q: Tensor, k: Tensor, v: Tensor, atoms: Tensor, scale: float, causal: bool) -> None:
    # Nothing is kept: the compiler's own CUDA graphs raise if anything but their results outlives them in their memory.
    _attend(_Planner, out, q, k, v, atoms, scale, causal)
