"""Runs a plan's atoms with torch operations."""

import functools
from collections import defaultdict

import torch
from torch import Tensor

from atomattn import _C, fp8, planning
from atomattn.backends import RunPlan, Scoring, torch_merge
from atomattn.backends.torch_tiles import RowBand, Rows, Softmax, State, in_whole_tiles, keyless_lse, widen
from atomattn.params import PlanSpec, forward_params


def prepare_plan(spec: PlanSpec, *_: Tensor) -> RunPlan:
    return functools.partial(_run_plan, spec)


@torch.no_grad()
def _run_plan(
    spec: PlanSpec,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    workspace: Tensor | None,
    scoring: Scoring,
) -> None:
    assert workspace is not None
    params = forward_params(q, k, v, out, planning.params_of(spec, workspace))
    parts_by_rows: dict[tuple[int, ...], list[_C.Atom]] = defaultdict(list)
    shared: list[_C.Atom] = []
    for chain in planning.read_chains(spec, workspace):
        for atom in chain:
            rows = atom.request.first_token, atom.first_row, atom.num_rows, atom.kv_head
            (shared if atom.is_shared else parts_by_rows[rows]).append(atom)

    # `out` may be q itself, and tokens that no atom covers need their empty result.
    result = widen(out.new_zeros(out.shape))
    lses = keyless_lse(scoring, q).expand(q.shape[1], len(q)).clone()
    with torch.autocast(q.device.type, enabled=False):
        for parts in parts_by_rows.values():
            parts.sort(key=lambda atom: atom.part)
            tokens, heads, state = _attend(spec, params, parts, q, k, v, scoring)
            result[tokens, heads], lses[heads, tokens] = state
        for atom in shared:
            tokens, heads, (part, part_lse) = _attend(spec, params, [atom], q, k, v, scoring._replace(sinks=None))
            merged = torch_merge.merge((part, result[tokens, heads]), (part_lse, lses[heads, tokens]))
            result[tokens, heads], lses[heads, tokens] = merged
    out.copy_(result)
    if lse is not None:
        lse.copy_(lses)


def _attend(
    spec: PlanSpec, params: _C.ForwardParams, parts: list[_C.Atom], q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor, State]:
    """Runs atoms that have the same rows. Returns the tokens and heads of those that lie in q, and their results."""
    first = parts[0]
    # A product's bits depend on its shape, so under batch_invariant all have the same.
    rows = torch.arange(params.tile_rows if spec.batch_invariant else first.num_rows, device=q.device)
    rows = rows.clamp(max=first.num_rows - 1)
    tokens, positions = torch.tensor(_C.read_tokens(params, first), device=q.device)[:, rows]
    heads = first.kv_head * params.h_h_k_ratio + (first.first_row + rows) % params.h_h_k_ratio
    exists = tokens < len(q)
    queries = q.new_zeros(len(rows), q.shape[2]).index_put_((exists,), q[tokens[exists], heads[exists]])

    softmax = Softmax(Rows(scoring, queries, heads[:, None], positions[:, None]), params.dv)
    for atom in parts:
        band, keys_and_values = RowBand.of(params, atom, q.device), _keys_and_values(params, atom, k, v, scoring)
        if spec.tree_size and not atom.is_shared:
            band, softmax.rows.mask = _with_tree(params, atom, band)
        if spec.batch_invariant:
            band, keys_and_values = in_whole_tiles(
                RowBand(band.keys, band.begin[rows], band.end[rows]), *keys_and_values
            )
        softmax.attend(*keys_and_values, band)
    rows_out, rows_lse = softmax.result()
    return tokens[exists], heads[exists], (rows_out[exists], rows_lse[exists])


def _with_tree(params: _C.ForwardParams, atom: _C.Atom, band: RowBand) -> tuple[RowBand, Tensor]:
    """A band that hides nothing, and the mask that takes its place."""
    keys, first_new = torch.arange(atom.request.num_keys, device=band.begin.device), atom.request.first_position
    mask = (band.begin <= keys) & (keys < band.end)
    tree = torch.tensor(_C.read_tree(params, atom), device=keys.device)
    mask[:, max(first_new, 0) :] |= tree[:, max(-first_new, 0) :]
    return RowBand(band.keys, keys.new_tensor(0), keys.new_tensor(len(keys))), mask


def _keys_and_values(
    params: _C.ForwardParams, atom: _C.Atom, k: Tensor, v: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    offsets = torch.arange(atom.key_end - atom.key_begin, device=k.device) + atom.key_begin % params.page_size
    pages = torch.tensor(_C.read_pages(params, atom), dtype=torch.int64, device=k.device)[offsets // params.page_size]
    exists = (pages >= 0) & (pages < params.num_pages)
    slots = pages[exists], offsets[exists] % params.page_size, atom.kv_head

    def gather(cache: Tensor, scale: float | Tensor) -> Tensor:
        """A page outside the cache reads as zeros, as it does in the kernel."""
        values = widen(cache[slots]) * fp8.scale_of_head(scale, atom.kv_head)
        return values.new_zeros(len(offsets), cache.shape[-1]).index_put_((exists,), values)

    return gather(k, scoring.k_scale), gather(v, scoring.v_scale)
