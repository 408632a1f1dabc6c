"""What a plan requires of its options and of a batch's metadata."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from atomattn import checks, planning
from atomattn.params import PlanSpec


def check_options(
    max_requests: int,
    max_columns: int,
    device: torch.device,
    *,
    max_tokens: int,
    heads_q: int,
    heads_kv: int,
    head_dim: int,
    page_size: int,
    head_dim_v: int | None,
    kv_dtype: torch.dtype | None,
    causal: bool,
    window: Sequence[int] | None,
    chunk: int | None,
    spans: Tensor | None,
    tree_mask: Tensor | None,
    share_prefixes: bool,
    batch_invariant: bool,
    sm_margin: int,
) -> PlanSpec:
    """The keywords are those of `plan`, which has their defaults."""
    if kv_dtype is not None and not (isinstance(kv_dtype, torch.dtype) and kv_dtype.is_floating_point):
        raise TypeError(f"kv_dtype must be a floating-point dtype or None, not {kv_dtype!r}")
    tree_size = 0 if tree_mask is None else checks.tensor("tree_mask", tree_mask, "tokens", "nodes").shape[1]
    spec = PlanSpec(
        "table",
        checks.whole("the number of requests", max_requests, 0),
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
    return spec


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


def check_metadata(spec: PlanSpec, device: torch.device, *metadata: Any) -> None:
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
