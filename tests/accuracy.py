"""The accuracy rule: at most twice the error of plain PyTorch in the same dtype, plus a small floor.

Errors are measured against the float64 reference, relative to each row's own norm. A row over many keys has a small
output, and an absolute measure would let its faults hide behind the large outputs of short rows.
"""

import torch

from atomattn import reference

# Plain PyTorch can be exact by luck. For the 16-bit types the floor is half the largest error of one rounding.
FLOOR = {torch.bfloat16: 2**-9, torch.float16: 2**-12, torch.float32: 1e-6, torch.float64: 1e-12}
# One row varies more than the mean of all rows does.
ROW_FLOOR_FACTOR = 4
# The LSE is float32 for every input dtype.
LSE_FLOOR = 1e-5


def assert_accurate(out, plain, exact):
    """Holds `out` to the rule, on the mean over its rows and on its worst row. A row is the last dimension."""
    assert (out.shape, out.dtype) == (plain.shape, plain.dtype)
    assert plain.isfinite().all(), "the yardstick itself is not finite"
    assert out.isfinite().all(), f"rows that are not finite: {_locate(~out.isfinite().all(-1))}"
    norms = exact.norm(dim=-1)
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


def _locate(wrong):
    return f"{int(wrong.sum())} of {list(wrong.shape)}, first {wrong.nonzero()[:6].tolist()}"
