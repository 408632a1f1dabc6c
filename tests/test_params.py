"""Each field of the structs that the builders fill."""

import math

import pytest
import torch

from atomattn import _C, params
from atomattn.params import Band, PlanSpec
from atomattn.params.variants import packed_mask_bytes

CPU = torch.device("cpu")
SPEC = PlanSpec("table", 3, 50, 9, 12, 4, 136, 72, 48, False, 100, 7, chunk=64)


def fields_of(struct):
    return {
        name: getattr(struct, name) for name in dir(struct) if isinstance(getattr(type(struct), name, None), property)
    }


def fields_of_plain(struct):
    fields = fields_of(struct)
    mask, variants = fields.pop("mask"), fields.pop("variants")
    assert not (mask.ptr or mask.packed or variants.softcap or variants.p_dropout or variants.sinks_ptr)
    return fields


def described(name, tensor, batch_stride, row_stride, head_stride):
    strides = {"batch": batch_stride, "row": row_stride, "head": head_stride}
    return {f"{name}_ptr": tensor.data_ptr(), **{f"{name}_{dim}_stride": stride for dim, stride in strides.items()}}


def test_plan_params():
    fields = fields_of(params.plan_params(SPEC, CPU))
    assert fields_of(fields.pop("rates")) == {"sm_flops_per_us": 5.2e6, "sm_bytes_per_us": 48e3, "bytes_per_us": 4e5}
    assert fields == {
        **{"max_requests": 3, "max_tokens": 50, "max_columns": 9, "h_k": 4, "h_h_k_ratio": 3},
        **{"d_rounded": 192, "dv_rounded": 128, "tile_rows": 128, "tile_keys": 128},
        **{"is_paged": True, "page_size": 48, "box_rows": 16},
        **{"is_causal": False, "window_size_left": 100, "window_size_right": 7, "num_sm": 16, "workspace": 0},
        **{"attention_chunk": 64, "key_alignment": 16, "is_mirrored": False},
        **{"kv_element_bytes": 2, "shares_prefixes": True, "has_spans": False, "tree_words": 0},
        **{"fixed_parts": 0, "head_lanes": 4},
    }


@pytest.mark.parametrize(("page_size", "box_rows"), [(1, 1), (4, 1), (7, 1), (8, 8), (24, 8), (64, 64), (256, 64)])
def test_a_box_lies_inside_one_page(page_size, box_rows):
    assert params.plan_params(SPEC._replace(page_size=page_size), CPU).box_rows == box_rows


def test_forward_params():
    q = torch.empty(40, 20, 136, dtype=torch.bfloat16)[:, :12]
    k, v = torch.empty(5, 4, 48, 208, dtype=torch.bfloat16).transpose(1, 2).split([136, 72], dim=-1)
    out, lse = torch.empty(12, 40, 72, dtype=torch.bfloat16).transpose(0, 1), torch.empty(12, 40)
    plan = params.plan_params(SPEC, CPU)
    plan.workspace = 1 << 40
    layout = _C.Workspace(plan)

    assert fields_of_plain(params.forward_params(q, k, v, out, plan, lse=lse, scale=0.25)) == {
        **described("q", q, 40 * 20 * 136, 20 * 136, 136),
        **described("k", k, 4 * 48 * 208, 208, 48 * 208),
        **described("v", v, 4 * 48 * 208, 208, 48 * 208),
        **described("o", out, 40 * 72, 72, 40 * 72),
        **{"softmax_lse_ptr": lse.data_ptr(), "b": 1, "total_q": 40, "h": 12, "h_k": 4, "h_h_k_ratio": 3},
        **{"d": 136, "d_rounded": 192, "dv": 72, "dv_rounded": 128, "tile_rows": 128, "tile_keys": 128},
        **{"is_paged": True, "num_pages": 5, "page_size": 48, "box_rows": 16, "is_bf16": True},
        **{"scale_softmax": 0.25, "scale_softmax_log2": pytest.approx(0.25 / math.log(2))},
        **{"is_causal": False, "window_size_left": 100, "window_size_right": 7},
        **{"attention_chunk": 64, "key_alignment": 16, "is_mirrored": False},
        **{"workspace": 1 << 40, "schedule": 1 << 40, "atoms": layout.atoms, "num_atoms": layout.max_atoms},
        **{"block_table": layout.block_table, "covered": layout.covered, "arrivals": layout.arrivals},
        **{"oaccum_ptr": layout.partial_out, "partial_stats": layout.partial_stats, "num_sm": 16},
        **{"sharers": layout.sharers, "token_keys": 0, "tree_bits": 0, "tree_words": 0},
        **{"kv_type": _C.CacheType.like_q, "listed_tiles": 0},
        **dict.fromkeys(["causal_offset", "num_splits", "partial_stride", "last_heads", "draws", "num_counters"], 0),
    }


def test_defaults_and_64_bit_strides():
    q = torch.empty(2, 12, 136, dtype=torch.float16, device="meta")
    k, v = (torch.empty_strided((3, 48, 4, d), (2**33, 4 * d, d, 1), dtype=q.dtype, device="meta") for d in (136, 72))
    built = params.forward_params(q, k, v, q[..., :72], params.plan_params(SPEC, CPU))
    assert (built.k_batch_stride, built.is_bf16, built.softmax_lse_ptr) == (2**33, False, 0)
    assert built.scale_softmax == pytest.approx(136**-0.5)


def test_batches():
    offsets, lens = torch.zeros(8, dtype=torch.int64)[::2], torch.zeros(3, dtype=torch.int32)
    table, atoms = torch.zeros(9, 3, dtype=torch.int32).T, torch.zeros(5, 8, dtype=torch.int32)

    def flat(batch):
        fields = ((name, x.rows if isinstance(x, _C.TokenTable) else x) for name, x in fields_of(batch).items())
        values = {name: (x.ptr, x.stride, x.is_int64) if isinstance(x, _C.IntVector) else x for name, x in fields}
        return {name: value for name, value in values.items() if value not in (0, (0, 0, False))}

    assert flat(params.paged_batch(offsets, lens, table)) == {
        **{"num_requests": 3, "cu_seqlens_q": (offsets.data_ptr(), 2, True), "kv_lens": (lens.data_ptr(), 1, False)},
        **{"block_table": (table.data_ptr(), 3, False), "block_table_row_stride": 1, "num_columns": 9},
    }
    assert flat(params.packed_batch(lens, lens)) == {
        "num_requests": 2,
        **dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], (lens.data_ptr(), 1, False)),
    }
    assert flat(params.deepspeed_batch(atoms)) == {"num_requests": 5, "deepspeed_atoms": atoms.data_ptr()}


def dense_tensors(batch, heads, lengths, sizes):
    """q, k, v and out as [B, H, S, D] views of [B, S, H, D]."""
    shapes = [(0, 0), (1, 0), (1, 1), (0, 1)]
    return [
        torch.empty(batch, lengths[side], heads[side], sizes[size], dtype=torch.float16).transpose(1, 2)
        for side, size in shapes
    ]


def walk_of(walk):
    return {name: getattr(walk, name) for name in fields_of(_C.Walk()) if getattr(walk, name)}


def test_dense_params_draw_uneven_atoms():
    q, k, v, out = dense_tensors(3, (8, 4), (500, 700), (128, 64))
    built, size = params.dense_params(q, k, v, out, Band(causal=True, left=600))
    assert (built.q_batch_stride, built.q_row_stride, built.q_head_stride) == (500 * 8 * 128, 8 * 128, 128)
    assert (size, built.num_counters, built.arrivals) == (256, 1, built.workspace)
    assert walk_of(built) == {
        **{"b": 3, "total_q": 500, "h_k": 4, "h_h_k_ratio": 2, "page_size": 700, "box_rows": 128},
        **{"tile_rows": 128, "tile_keys": 128, "window_size_left": 600, "window_size_right": -1, "is_causal": True},
        **{"num_sm": 16, "num_atoms": 3 * 4 * 8, "causal_offset": 200, "num_splits": 1, "partial_stride": 128},
        **{"last_heads": 4, "key_alignment": 1, "draws": built.workspace},
    }


def test_a_mask_gets_lists_that_stay_linear_where_it_broadcasts():
    length = 1 << 18
    q, k, v, out = (torch.empty(2, 4, length, 64, dtype=torch.float16, device="meta") for _ in range(4))
    padding = torch.empty(2, 1, 1, length, dtype=torch.bool, device="meta")
    built, size = params.dense_params(q, k, v, out, Band(causal=True), mask=padding)
    assert fields_of(built.mask) == {
        **{"ptr": 0, "packed": 0, "type": _C.MaskType.bool, "batches": 2, "heads": 1, "rows": 1, "columns": length},
        **{"batch_stride": length, "head_stride": length, "row_stride": length, "column_stride": 1},
    }
    assert built.listed_tiles and built.draws
    assert size < padding.numel() and packed_mask_bytes(padding) < 9 * padding.numel()


def test_dense_params_split_a_long_decode():
    built, size = params.dense_params(*dense_tensors(1, (4, 2), (1, 30_000), (64, 64)), Band())
    rows = built.num_atoms * built.partial_stride
    assert built.num_atoms == 2 * built.num_splits > 2
    assert (built.num_counters, built.draws) == (rows, 0)
    assert built.arrivals + 4 * rows <= built.partial_stats <= built.oaccum_ptr - 8 * rows
    assert built.oaccum_ptr + 4 * 64 * rows <= built.workspace + size


def test_backward_params():
    q, k, v, out = dense_tensors(3, (8, 4), (500, 700), (136, 72))
    grad_out = torch.empty(out.shape, dtype=out.dtype)
    built, size, *plans = params.backward_params(grad_out, q, k, v, out, Band(True, 300, 9, 40), scale=0.5)
    fields = fields_of_plain(built)
    for name, tensor in {"q": q, "k": k, "v": v, "o": out, "grad_o": grad_out}.items():
        batch, head, row, _ = tensor.stride()
        assert fields_of(fields.pop(name)) == {
            "ptr": tensor.data_ptr(),
            "batch_stride": batch,
            "row_stride": row,
            "head_stride": head,
        }
    assert not any(any(fields_of(fields.pop(f"grad_{name}")).values()) for name in "qkv")

    shared = {"b": 3, "h_h_k_ratio": 1, "tile_rows": 128, "tile_keys": 64, "num_sm": 16, "num_splits": 1, "draws": 256}
    shared["key_alignment"] = 1
    assert walk_of(fields.pop("over_queries")) == shared | {
        **{"total_q": 500, "page_size": 700, "h_k": 8, "num_atoms": 3 * 8 * 4, "last_heads": 8},
        **{"is_causal": True, "window_size_left": 300, "window_size_right": 9, "causal_offset": 40},
    }
    assert walk_of(fields.pop("over_keys")) == shared | {
        **{"total_q": 700, "page_size": 500, "h_k": 4, "num_atoms": 3 * 4 * 6, "last_heads": 6},
        **{"window_size_right": 300, "causal_offset": -40, "is_mirrored": True},
    }
    stats_bytes = math.ceil(4 * 3 * 8 * 500 / 256) * 256
    assert (size, plans) == (256 + 2 * stats_bytes, [None, None])
    assert fields == {
        **{"b": 3, "seqlen_q": 500, "seqlen_k": 700, "h": 8, "h_k": 4, "is_bf16": False},
        **{"d": 136, "d_rounded": 192, "dv": 72, "dv_rounded": 128},
        **{"scale_softmax": 0.5, "scale_softmax_log2": pytest.approx(0.5 / math.log(2))},
        **{"workspace": 256, "counters": 256, "softmax_lse_log2_ptr": 512, "dsoftmax_sum": 512 + stats_bytes},
        **{"softmax_lse_ptr": 0, "grad_lse_ptr": 0, "dq_accum_ptr": 0, "side_by_side": False},
    }


@pytest.mark.parametrize("size", range(16, 257, 8))
def test_backward_workspace_leaves_room_for_the_results(size):
    """The output and the three gradients take four times the size of q, and the LSE a little more."""
    q = torch.empty(1, 1, 131_072, size, dtype=torch.bfloat16, device="meta")
    assert params.backward_params(q, q, q, q, q, Band(causal=True)).workspace_bytes + 4 * 131_072 < 2.5 * q.nbytes


def test_backward_splits_only_where_that_saves_time():
    def parts(length):
        q, k, v, out = dense_tensors(1, (1, 1), (length, 100), (128, 128))
        return params.backward_params(out, q, k, v, out, Band()).params.over_keys.num_splits

    assert parts(256) == 1 < parts(8192)
