"""The accuracy rule: at most twice the error of plain PyTorch in the same dtype, plus a small floor.

Errors are measured against the float64 reference, relative to each row's own norm. A row over many keys has a small
output, and an absolute measure would let its faults hide behind the large outputs of short rows.

A gradient's row can cancel to nearly nothing, as dq does for a query with one key, while the roundings of its terms
remain. Its error is therefore measured against the size of those terms, where that is larger than its norm.
"""

import torch

from atomattn import reference

# Plain PyTorch can be exact by luck. For the 16-bit types the floor is half the largest error of one rounding.
FLOOR = {torch.bfloat16: 2**-9, torch.float16: 2**-12, torch.float32: 1e-6, torch.float64: 1e-12}
# One row varies more than the mean of all rows does.
ROW_FLOOR_FACTOR = 4
# The LSE is float32 for every input dtype.
LSE_FLOOR = 1e-5
# The options that a score grows with, beside the scale.
SCORE_TERMS = ("softcap", "alibi_slopes", "mask", "sinks")


def assert_accurate(out, plain, exact, term_sizes=None):
    """Holds `out` to the rule, on the mean over its rows and on its worst row. A row is the last dimension."""
    assert (out.shape, out.dtype) == (plain.shape, plain.dtype)
    assert plain.isfinite().all(), "the yardstick itself is not finite"
    assert out.isfinite().all(), f"rows that are not finite: {_locate(~out.isfinite().all(-1))}"
    norms = exact.norm(dim=-1)
    if term_sizes is not None:
        # Below the smallest normal number, a dtype's error no longer shrinks with the value.
        least = torch.finfo(out.dtype).tiny * out.shape[-1] ** 0.5
        norms = norms.maximum(term_sizes)
        norms = norms.clamp(min=least).where(norms > 0, 0)
    live = norms > 0
    assert not out[~live].any(), f"rows that should be zero: {_locate(out.any(-1) & ~live)}"
    if not live.any():
        return

    errors, plain_errors = (((x - exact).norm(dim=-1) / norms).where(live, 0) for x in (out, plain))
    row_limit = 2 * plain_errors.max().item() + ROW_FLOOR_FACTOR * FLOOR[out.dtype]
    worst = errors.max().item()
    assert worst <= row_limit, f"rows that are far off ({worst:.2e} > {row_limit:.2e}): {_locate(errors > row_limit)}"
    mean, plain_mean = errors[live].mean().item(), plain_errors[live].mean().item()
    limit = 2 * plain_mean + FLOOR[out.dtype]
    assert mean <= limit, f"the mean error is too large ({mean:.2e} > {limit:.2e})"


def assert_accurate_lse(lse, plain, exact):
    assert lse.shape == exact.shape
    empty = exact.isneginf()
    wrong = torch.where(empty, ~lse.isneginf(), ~lse.isfinite())
    assert not wrong.any(), f"the LSE must be -inf for empty rows and finite for others: {_locate(wrong)}"
    if empty.all():
        return

    errors, plain_errors = (((x - exact).abs() / (1 + exact.abs())).where(~empty, 0) for x in (lse, plain))
    limit = 2 * plain_errors.max().item() + LSE_FLOOR
    worst = errors.max().item()
    assert worst <= limit, f"LSEs that are far off ({worst:.2e} > {limit:.2e}): {_locate(errors > limit)}"


def assert_accurate_paged(out, lse, q, k_cache, v_cache, *metadata, **options):
    """Checks a paged result. The rest are the arguments of `reference.paged_attention`, and `lse` may be None."""
    plain_out, plain_lse = reference.paged_attention(q, k_cache, v_cache, *metadata, return_lse=True, **options)
    exact_out, exact_lse = reference.paged_attention(
        q.double(), k_cache.double(), v_cache.double(), *metadata, return_lse=True, **options
    )
    assert_accurate(out, plain_out, exact_out)
    if lse is not None:
        assert_accurate_lse(lse, plain_lse, exact_lse)


def assert_close_to_float32(out, wide):
    """A stricter rule for large scores, whose rounding to 16 bits makes plain PyTorch a poor yardstick."""
    assert_accurate(out, wide.to(out.dtype), wide.double())


def assert_same_bits(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def gradient_term_sizes(grad_out, grad_lse, q, k, v, *, scale=None, dropout_p=0.0, **options):
    """For each row of dq, dk and dv, the norm that it would have if its terms had random signs. Inputs are dense.

    With weights P, a score's gradient is about P * (|grad_out| |v| / sqrt(Dv) + grad_lse). Attention with doubled
    scores has weights in proportion to P squared, so it sums the squared terms over keys, and its dv over queries.
    Dropout only thins the terms out, and is left aside.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    q_squared, k_squared, v_squared, grad_squared = (x.square().sum(-1, keepdim=True) for x in (q, k, v, grad_out))
    by_query = torch.cat([grad_squared / v.shape[-1], grad_lse.square()[..., None]], -1) * scale**2
    by_key = torch.cat([v_squared, torch.ones_like(v_squared)], -1)

    _, lse = reference.attention(q, k, by_key, scale=scale, return_lse=True, **options)
    values = torch.cat([by_key * k_squared, k_squared], -1).requires_grad_()
    doubled = {name: _doubled(options[name]) for name in SCORE_TERMS if name in options}
    over_keys, doubled_lse = reference.attention(q, k, values, scale=2 * scale, return_lse=True, **options | doubled)
    proportion = (doubled_lse - 2 * lse).exp().nan_to_num()[..., None]
    (over_queries,) = torch.autograd.grad(
        over_keys, values, proportion * torch.cat([by_query * q_squared, grad_squared], -1)
    )
    squares = proportion * by_query * over_keys.detach()[..., :2], by_key * over_queries[..., :2], over_queries[..., 2:]
    return [x.sum(-1).sqrt() for x in squares]


def _doubled(term):
    if not isinstance(term, torch.Tensor):
        return term and 2 * term
    return 2 * term.detach().double() if term.is_floating_point() else term


def _locate(wrong):
    return f"{int(wrong.sum())} of {list(wrong.shape)}, first {wrong.nonzero()[:6].tolist()}"
