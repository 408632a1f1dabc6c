"""The cache call's two steps. Each prepares itself in its first call, and later takes tensors of the same layouts.

Both take their rows packed, as [T, H, D], or as [B, S, H, D]. A view costs half as much as a launch, so they leave the
second form as it is where the kernel needs only its address.
"""

from typing import Any

import torch
from torch import Tensor

from atomattn import Plan, append_kv, cache, layouts, plan, serving
from atomattn.backends import Scoring, choice
from atomattn.compat import slots
from atomattn.compat.cache_arguments import NewTokens, Planning, Scores
from atomattn.params.ops import Rotary

# cu_seqlens_q, kv_lens and the block table. Without the first, the requests share the tokens evenly. Without the last,
# request i has the one page i.
Batch = tuple[Tensor | None, Tensor, Tensor | None]


class Appender:
    def __init__(self, planning: Planning) -> None:
        self._is_banded = planning.causal or planning.left >= 0 or planning.right >= 0 or planning.chunk > 0
        self._locate: slots.Locator | None = None
        self._append: cache.Append | None = None
        self._rotates_q = False

    def __call__(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, batch: Batch, new: NewTokens, scores: Scores
    ) -> tuple[Tensor, Tensor]:
        """Returns q, rotated if that is asked for, and the requests' new lengths."""
        (_, cached, table), (k, v, cos, _, new_offsets, _, interleaved) = batch, new
        if self._locate is None:
            self._locate = slots.Locator(k.shape[:-2].numel(), k_cache.shape[1], cached, new_offsets, table)
            self._needs_rows = not (k.is_cuda and _views_as_rows(k) and _views_as_rows(v))
        places, positions, lengths = self._locate(cached, new_offsets, table)
        q, rotary = (q, cache.NO_ROTARY) if cos is None else self._rotary(_rows(q), batch, new, positions)
        if self._needs_rows:
            k, v = _rows(k), _rows(v)
        if self._append is None:
            self._append = cache.prepare_append(interleaved, _rows(k), _rows(v), k_cache, v_cache, places, *rotary)
        self._append(k, v, k_cache, v_cache, places, rotary, scores.k_scale, scores.v_scale)
        return q, lengths

    def _rotary(self, q: Tensor, batch: Batch, new: NewTokens, positions: Tensor) -> tuple[Tensor, Rotary]:
        """A copy of q, and the append's rotary embedding. That rotates the copy too, if its positions are k's."""
        (offsets, cached, _), (_, _, cos, sin, new_offsets, rotary_starts, interleaved) = batch, new
        q, tokens, starts = q.clone(), positions.shape[0], cached if rotary_starts is None else rotary_starts
        if rotary_starts is not None:
            positions = _positions(tokens, starts, new_offsets)
        # Queries that see every key all take the position of their request's first.
        counts_up = self._is_banded or (offsets is None and q.shape[0] == cached.shape[0])
        rotates_q = counts_up and offsets is new_offsets and q.shape[0] == tokens
        if rotates_q != self._rotates_q:  # Layouts do not tell whether the two offsets are one tensor.
            self._append, self._rotates_q = None, rotates_q
        if rotates_q:
            return q, Rotary(q, cos, sin, positions)
        q_positions = _positions(len(q), starts, offsets)
        if not counts_up:
            q_positions = q_positions - _positions(len(q), torch.zeros_like(starts), offsets)
        _rotate(q, q_positions, cos=cos, sin=sin, interleaved=interleaved)
        return q, Rotary(None, cos, sin, positions)


class Attender:
    """Keeps a plan, with its scratch memory. The output has the layout `result`, unless the caller brings one."""

    def __init__(self, planning: Planning, result: Tensor, device: torch.device) -> None:
        self._planning, self._new_out = planning, layouts.allocator(result, device)
        self._plan: Plan | None = None

    def __call__(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        batch: Batch,
        scoring: Scoring,
        out: Tensor | None,
        with_lse: bool,
    ) -> tuple[Tensor, Any]:
        """Returns the output, and the LSE [H, T] if it is asked for."""
        if out is None:
            out = self._new_out()
        else:
            torch._C._increment_version((out,))
        if self._plan is None:
            self._plan = self._prepare(q, k_cache, v_cache, batch, out)
        else:
            self._plan.update_if_changed(*self._completed(*batch))
        lse = layouts.empty_lse(_rows(out)) if with_lse else None
        q, target = (_rows(q), _rows(out)) if self._needs_rows else (q, out)
        self._launch(q, k_cache, v_cache, target, lse, self._plan.workspace, scoring)
        return out, lse

    def _completed(
        self, offsets: Tensor | None, kv_lens: Tensor, table: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self._even_offsets if offsets is None else offsets, kv_lens, self._own_pages if table is None else table

    def _prepare(self, q: Tensor, k_cache: Tensor, v_cache: Tensor, batch: Batch, out: Tensor) -> Plan:
        (offsets, kv_lens, table), rows, planning = batch, _rows(q), self._planning
        if offsets is None:
            self._even_offsets = torch.arange(len(kv_lens) + 1, device=q.device) * (len(rows) // max(1, len(kv_lens)))
        if table is None:
            self._own_pages = torch.arange(len(kv_lens), device=q.device)[:, None]
        made = plan(
            *self._completed(*batch),
            max_tokens=rows.shape[0],
            heads_q=rows.shape[1],
            heads_kv=v_cache.shape[2],
            head_dim=rows.shape[2],
            head_dim_v=v_cache.shape[3],
            page_size=v_cache.shape[1],
            kv_dtype=k_cache.dtype,
            causal=planning.causal,
            window=(planning.left, planning.right),
            chunk=planning.chunk or None,
            share_prefixes=False,  # A plan that shares is made anew by every update.
            batch_invariant=planning.batch_invariant,
            sm_margin=planning.sm_margin,
        )
        self._launch = serving.prepare_launch(made, rows, k_cache, v_cache, _rows(out))
        self._needs_rows = not (q.is_cuda and choice.suits_cute(q, v_cache) and _views_as_rows(q))
        return made


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -3)


def _views_as_rows(x: Tensor) -> bool:
    return x.dim() == 3 or 1 in x.shape[:2] or x.stride(0) == x.shape[1] * x.stride(1)


def _positions(tokens: int, starts: Tensor, offsets: Tensor | None) -> Tensor:
    return slots.locate(tokens, 1, starts, offsets, None)[1]


def _rotate(q: Tensor, positions: Tensor, **rotary: Any) -> None:
    """In place, by an append that stores nothing."""
    unused, nowhere = q.new_empty(1, 1, 1, q.shape[2]), torch.full_like(positions, -1)
    append_kv(q[:, :1], q[:, :1], unused, unused, nowhere, q=q, positions=positions, **rotary)
