"""Builders that fill the C++ structs which the planner and the kernels take. They trust their arguments."""

from atomattn.params.backward import backward_params, head_tensor
from atomattn.params.forward import dense_params, forward_params
from atomattn.params.ops import append_params, merge_params
from atomattn.params.plan import PlanSpec, deepspeed_batch, packed_batch, paged_batch, plan_params
from atomattn.params.walk import Band

__all__ = [
    "Band",
    "PlanSpec",
    "append_params",
    "backward_params",
    "deepspeed_batch",
    "dense_params",
    "forward_params",
    "head_tensor",
    "merge_params",
    "packed_batch",
    "paged_batch",
    "plan_params",
]
