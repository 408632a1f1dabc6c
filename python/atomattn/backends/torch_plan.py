"""Runs a plan's atoms with torch operations."""

import functools
from collections import defaultdict

import torch
from torch import Tensor

from atomattn import _C, fp8, planning
from atomattn.backends import RunPlan, Scoring
from atomattn.backends.torch_tiles import RowBand, Rows, Softmax, keyless_lse, widen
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
    parts_by_rows = defaultdict(list)
    for chain in planning.read_chains(spec, workspace):
        for atom in chain:
            parts_by_rows[atom.request.first_token, atom.first_row, atom.num_rows, atom.kv_head].append(atom)

    # `out` may be q itself, and tokens that no atom covers need their empty result.
    result = out.new_zeros(out.shape)
    if lse is not None:
        lse.copy_(keyless_lse(scoring, q))
    with torch.autocast(q.device.type, enabled=False):
        for (first_token, first_row, num_rows, kv_head), parts in parts_by_rows.items():
            num_rows = min(num_rows, (len(q) - first_token) * params.h_h_k_ratio - first_row)
            if num_rows <= 0:
                continue
            rows = torch.arange(first_row, first_row + num_rows, device=q.device)
            tokens, heads = (
                first_token + rows // params.h_h_k_ratio,
                kv_head * params.h_h_k_ratio + rows % params.h_h_k_ratio,
            )
            positions = parts[0].request.first_position + tokens - first_token
            softmax = Softmax(Rows(scoring, q[tokens, heads], heads[:, None], positions[:, None]), params.dv)
            for atom in sorted(parts, key=lambda atom: atom.part):
                atom.num_rows = num_rows
                softmax.attend(*_keys_and_values(params, atom, k, v, scoring), RowBand.of(params, atom, q.device))
            rows_out, rows_lse = softmax.result()
            result[tokens, heads] = rows_out.to(out.dtype)
            if lse is not None:
                lse[heads, tokens] = rows_lse.to(lse.dtype)
    out.copy_(result)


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
