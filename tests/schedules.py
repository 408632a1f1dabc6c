"""Sends problems of any size down one of backward's schedules, which sizes would otherwise choose."""

import contextlib
import math
from unittest import mock

from atomattn import layouts
from atomattn.params import backward

# The keys from which a pass fuses, and whether separate passes share a launch. A call that lacks one takes the next.
SCHEDULES = {"fused": (0, True), "side-by-side": (math.inf, True), "in-turn": (math.inf, False)}


def backward_schedule(name):
    least_keys, shares_a_launch = SCHEDULES[name]
    thresholds = dict.fromkeys(backward._FUSED_MIN_KEYS, least_keys)
    return _forced(_FUSED_MIN_KEYS=thresholds, _has_few_waves=lambda *_: shares_a_launch)


def backward_in_parts(count):
    return _forced(_choose_splits=lambda *_: count)


@contextlib.contextmanager
def _forced(**rules):
    layouts.forget_layouts()
    try:
        with mock.patch.multiple(backward, **rules):
            yield
    finally:
        layouts.forget_layouts()
