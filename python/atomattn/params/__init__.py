"""Builders that fill the C++ structs which the planner and the kernels take. They trust their arguments."""

from atomattn.params.forward import dense_params, forward_params
from atomattn.params.ops import append_params, merge_params
from atomattn.params.plan import PlanSpec, deepspeed_batch, packed_batch, paged_batch, plan_params

__all__ = [
    "PlanSpec",
    "append_params",
    "deepspeed_batch",
    "dense_params",
    "forward_params",
    "merge_params",
    "packed_batch",
    "paged_batch",
    "plan_params",
]
