"""Merging results over disjoint sets of keys with torch operations. The gradients here serve the kernel too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from atomattn import layouts


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The output, which is at least as wide as the LSEs, and its LSE."""
    weights, total = _weigh(lses)
    parts = zip(weights, outs, lses, strict=True)
    terms = (layouts.lse_as_column(weight) * _live_rows(out, lse) for weight, out, lse in parts)
    return sum(terms, start=total.new_zeros(())), total


def gradients(
    outs: Sequence[Tensor], lses: Sequence[Tensor], grad_out: Tensor, grad_lse: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    weights, _ = _weigh(lses)
    grad_out = grad_out.to(torch.promote_types(grad_out.dtype, weights.dtype))
    grad_outs = [layouts.lse_as_column(weight) * grad_out for weight in weights]

    grad_weights = torch.stack([(grad_out * _live_rows(*part)).sum(-1) for part in zip(outs, lses, strict=True)])
    grad_weights = grad_weights.mT if grad_out.dim() == 3 else grad_weights
    grad_lses = weights * (grad_weights - (weights * grad_weights).sum(0) + grad_lse)
    return grad_outs, list(grad_lses.unbind())


def _weigh(lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each part's share of each row, stacked, and the merged LSE."""
    logits = torch.stack(list(lses))
    empty = logits.isinf()
    no_keys = empty.all(0)
    # Rows without keys are computed on zeros and replaced afterwards, which keeps NaN out of every derivative.
    logits = logits.masked_fill(empty, -torch.inf).masked_fill(no_keys, 0)
    return logits.softmax(0).masked_fill(empty, 0), logits.logsumexp(0).masked_fill(no_keys, -torch.inf)


def _live_rows(out: Tensor, lse: Tensor) -> Tensor:
    return out.masked_fill(layouts.lse_as_column(lse).isinf(), 0)
