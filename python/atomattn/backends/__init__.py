"""What the backends take and return."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

# Biases such as finfo.min swamp their scores, and all give this one. It is small enough for a float32 LSE to
# count them, which backward needs in a row that has no other. mask/biases.cuh has the same.
LOWEST_SCORE = -69632.0


class Scoring(NamedTuple):
    """How products become weights. Any of it may change from call to call, but for the mask's layout."""

    scale: float
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None  # contiguous [H], in the LSE's dtype
    sinks: Tensor | None = None  # likewise
    dropout_p: float = 0.0
    dropout_seed: Tensor | None = None  # int64 [1]
    mask: Tensor | None = None  # 4-D with any strides, of size 1 where it is broadcast; bool, q's dtype or float32
    packed_mask: Tensor | None = None  # from cute.pack_mask(mask); without it that backend packs for itself
    k_scale: float | Tensor = 1.0  # a tensor is contiguous float32, [1] or [Hk]
    v_scale: float | Tensor = 1.0

    @property
    def needs_deltas(self) -> bool:
        """Whether a gradient other than those of q, k and v may be asked for."""
        return self.sinks is not None or (self.mask is not None and self.mask.is_floating_point())


# The offsets of packed queries and keys, and the queries' spans.
Offsets = tuple[Tensor, Tensor, Tensor | None] | None
Gradients = tuple[Tensor, Tensor, Tensor]

# What a backend prepares for each layout.
# q, k, v, out, the LSE and the plan's workspace.
RunPlan = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Scoring], None]
# q, k, v, the offsets, out and the LSE.
Attend = Callable[[Tensor, Tensor, Tensor, Offsets, Tensor, Tensor | None, Scoring], None]
# (grad_out, q, k, v, out), the LSE and its gradient, both contiguous, and the offsets. After dq, dk and dv come the
# deltas, if the scoring needs them: rowsum(grad_out * out) - grad_lse, in the LSE's shape. Rows without keys may hold
# anything there.
Differentiate = Callable[
    [tuple[Tensor, ...], Tensor, Tensor | None, Offsets, Scoring], tuple[Tensor, Tensor, Tensor, Tensor | None]
]
