"""Moving between padded batches and packed tokens, which callers of the packed functions import beside them."""

import torch
from torch import Tensor

__all__ = ["index_first_axis", "index_put_first_axis", "pad_input", "unpad_input"]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of [B, S, ...] that either mask keeps. Waits for the GPU, which alone knows their number.

    Returns them, their flat indices, their offsets, the longest length, and the lengths by `attention_mask` alone.
    """
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    (indices,), lengths = torch.where(kept.flatten()), kept.sum(1)
    offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, offsets, int(lengths.max()), used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return torch.unflatten(index_put_first_axis(hidden_states, indices, batch * seqlen), 0, (batch, seqlen))
