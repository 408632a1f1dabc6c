"""The forward pass of every call that has a plan: paged, DeepSpeed's and packed."""


from torch import Tensor

from atomattn import planning
from atomattn.backends import cute, torch_plan
from atomattn.params import PlanSpec, forward_params

# Where the params say the workspace is. Each launch moves them to the real one.
_STAND_IN_ADDRESS = 256


def prepare(spec: PlanSpec, backend: str, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> cute.Forward:
    if backend == "torch":

        def run(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, workspace: Tensor | None, scale: float) -> None:
            assert workspace is not None
            params = forward_params(q, k, v, out, planning.params_of(spec, workspace))
            torch_plan.run_plan(params, q, k, v, out, lse, scale)

        return run

    plan = planning.params_at(spec, q.device, _STAND_IN_ADDRESS)
    return cute.prepare_forward(lambda q, k, v, out: forward_params(q, k, v, out, plan), q, k, v, out)
