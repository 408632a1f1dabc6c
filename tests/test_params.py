"""Each field of the structs that the builders fill."""

import math

import pytest
import torch

from atomattn import _C, params
from atomattn.params import PlanSpec

CPU = torch.device("cpu")
SPEC = PlanSpec("table", 3, 50, 9, 12, 4, 136, 72, 48, False, 100, 7)


def fields_of(struct):
    return {name: getattr(struct, name) for name, member in vars(type(struct)).items() if isinstance(member, property)}


def described(name, tensor, batch_stride, row_stride, head_stride):
    strides = {"batch": batch_stride, "row": row_stride, "head": head_stride}
    return {f"{name}_ptr": tensor.data_ptr(), **{f"{name}_{dim}_stride": stride for dim, stride in strides.items()}}


def test_plan_params():
    fields = fields_of(params.plan_params(SPEC, CPU))
    assert fields_of(fields.pop("rates")) == {"sm_flops_per_us": 5.2e6, "sm_bytes_per_us": 75e3, "bytes_per_us": 4e5}
    assert fields == {
        **{"max_requests": 3, "max_tokens": 50, "max_columns": 9, "h_k": 4, "h_h_k_ratio": 3},
        **{"d_rounded": 192, "dv_rounded": 128, "tile_rows": 128, "tile_keys": 128},
        **{"is_paged": True, "page_size": 48, "box_rows": 16},
        **{"is_causal": False, "window_size_left": 100, "window_size_right": 7, "num_sm": 16, "workspace": 0},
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

    assert fields_of(params.forward_params(q, k, v, out, plan, lse=lse, scale=0.25)) == {
        **described("q", q, 40 * 20 * 136, 20 * 136, 136),
        **described("k", k, 4 * 48 * 208, 208, 48 * 208),
        **described("v", v, 4 * 48 * 208, 208, 48 * 208),
        **described("o", out, 40 * 72, 72, 40 * 72),
        **{"softmax_lse_ptr": lse.data_ptr(), "b": 1, "total_q": 40, "h": 12, "h_k": 4, "h_h_k_ratio": 3},
        **{"d": 136, "d_rounded": 192, "dv": 72, "dv_rounded": 128, "tile_rows": 128, "tile_keys": 128},
        **{"is_paged": True, "num_pages": 5, "page_size": 48, "box_rows": 16, "is_bf16": True},
        **{"scale_softmax": 0.25, "scale_softmax_log2": pytest.approx(0.25 / math.log(2))},
        **{"is_causal": False, "window_size_left": 100, "window_size_right": 7},
        **{"workspace": 1 << 40, "schedule": 1 << 40, "atoms": layout.atoms, "num_atoms": layout.max_atoms},
        **{"block_table": layout.block_table, "covered": layout.covered, "arrivals": layout.arrivals},
        **{"oaccum_ptr": layout.partial_out, "partial_stats": layout.partial_stats, "num_sm": 16},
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
        fields = fields_of(batch).items()
        values = {name: tuple(fields_of(x).values()) if isinstance(x, _C.IntVector) else x for name, x in fields}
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
