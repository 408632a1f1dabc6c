"""Launches the Triton kernels that run a plan."""

import torch
from torch import Tensor

from atomattn import _C, planning
from atomattn.backends import RunPlan, Scoring
from atomattn.backends.triton import arguments
from atomattn.backends.triton.blocks import Blocks, Overrides, choose_blocks
from atomattn.backends.triton.kernels import atoms, forward
from atomattn.backends.triton.kernels.tiles import View
from atomattn.backends.triton.launcher import Launcher
from atomattn.params import PlanSpec

# Enough to even out the SMs, and few enough that those without work cost little.
_PROGRAMS_PER_SM = 8


def prepare_plan(overrides: Overrides, spec: PlanSpec, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> RunPlan:
    params = planning.params_at(spec, q.device, 0)
    layout, device = _C.Workspace(params), q.get_device()
    arrays = (
        layout.atoms // 4,
        layout.covered // 4,
        layout.sharers // 4,
        None if spec.source == "deepspeed" else layout.block_table // 4,
        layout.token_keys // 4 if params.has_spans or params.tree_words else None,
        layout.tree_bits // 4 if params.tree_words else None,
        params.tree_words or None,
    )
    heads, rows = (params.h_k, params.h_h_k_ratio, len(q)), len(q) * spec.heads_q
    shape = *heads, *arguments.band(spec.band), len(k)
    passes = choose_blocks(q, v, overrides)

    def launcher(blocks: Blocks, most_rows: int, is_narrow: bool) -> Launcher:
        if "stages" not in overrides:  # a page's id and its keys each take half of them
            blocks = blocks._replace(stages=2 * blocks.stages - 1)
        slices = blocks.slices(spec.head_dim_v)
        programs = max(1, params.num_sm // slices) if spec.sm_margin else _PROGRAMS_PER_SM * params.num_sm
        grid = min(programs, layout.max_atoms), slices, 1
        return Launcher(atoms.atomattn_run_atoms, grid, *shape, most_rows, spec.page_size, is_narrow, blocks=blocks)

    kinds = launcher(passes.wide, params.tile_rows, False), launcher(passes.narrow, _C.NARROW_ROWS, True)
    finish = Launcher(atoms.atomattn_finish_rows, (rows, 1, 1), *heads)
    view_q, view_out = arguments.viewer(q), arguments.viewer(out)

    def run(
        q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, workspace: Tensor | None, scoring: Scoring
    ) -> None:
        assert workspace is not None
        if not rows:
            return
        if q.untyped_storage().data_ptr() == out.untyped_storage().data_ptr():
            # One program may write a row's columns while another still reads them.
            q = torch.empty_strided(q.shape, q.stride(), dtype=q.dtype, device=q.device).copy_(q.detach())
        floats = workspace.view(torch.float32)
        partial_out = arguments.view(floats[layout.partial_out // 4 :][: spec.head_dim_v], 0, params.dv_rounded, 0)
        partial = partial_out, floats[layout.partial_stats // 4 :]
        tensors = forward.Tensors(view_q(q), _cache_view(k), _cache_view(v), view_out(out), lse, *partial)
        plan, owners = atoms.Workspace(workspace.view(torch.int32), *arrays), q.new_empty(rows, dtype=torch.int64)
        kernel_scoring = arguments.kernel_scoring(scoring)
        with torch.cuda.device(device):
            for run_atoms in kinds:
                run_atoms(tensors, kernel_scoring, plan, owners)
            finish(tensors, scoring.sinks, plan, owners)

    return run


def _cache_view(cache: Tensor) -> View:
    return arguments.view(cache.view(torch.uint8) if cache.dtype == torch.float8_e4m3fn else cache, *cache.stride()[:3])
