"""Launches the CuTe kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from atomattn import _C, layouts

# q, k, v, out, the LSE, the workspace and the scale.
Forward = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None, float], None]
ForwardBuilder = Callable[[Tensor, Tensor, Tensor, Tensor], _C.ForwardParams]


def prepare_forward(build: ForwardBuilder, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Forward:
    """The launch for all tensors that have the layouts of these."""
    params, device = build(q, k, v, out), q.get_device()
    in_place, is_empty = all(map(layouts.has_aligned_rows, (q, k, v, out))), not out.numel()

    def launch(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, workspace: Tensor | None, scale: float) -> None:
        if is_empty:
            return
        q_ptr, k_ptr, v_ptr, out_ptr = q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr()
        if in_place and not (q_ptr | k_ptr | v_ptr | out_ptr) % 16:
            lse_ptr = 0 if lse is None else lse.data_ptr()
            workspace_ptr = 0 if workspace is None else workspace.data_ptr()
            stream = torch._C._cuda_getCurrentRawStream(device)
            _C.forward(params, q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, workspace_ptr, scale, device, stream)
            return
        with torch.no_grad():
            q, k, v = map(layouts.aligned, (q, k, v))
            result = out if layouts.is_aligned(out) else out.new_empty(out.shape)
            prepare_forward(build, q, k, v, result)(q, k, v, result, lse, workspace, scale)
            out.copy_(result)

    return launch
