"""Sends problems of any size down one of backward's schedules, which sizes would otherwise choose."""

import contextlib
import math
from unittest import mock

from atomattn import layouts
from atomattn.params import backward

# The keys from which a pass fuses, and whether separate passes share a launch. A call that lacks one takes the next.
SCHEDULES = {"fused": (0, True), "side-by-side": (math.inf, True), "in-turn": (math.inf, False)}


@contextlib.contextmanager
def backward_schedule(name):
    least_keys, shares_a_launch = SCHEDULES[name]
    with (
        mock.patch.dict(backward._FUSED_MIN_KEYS, dict.fromkeys(backward._FUSED_MIN_KEYS, least_keys)),
        mock.patch.object(backward, "_has_few_waves", lambda *_: shares_a_launch),
        contextlib.ExitStack() as afterwards,
    ):
        afterwards.callback(layouts.forget_layouts)
        layouts.forget_layouts()
        yield
