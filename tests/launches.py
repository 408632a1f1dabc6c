"""Counts the calls that reach a backend, to show that a client's attention really ran here."""

import collections
import contextlib
from unittest import mock

from atomattn import serving, training_ops

_PLACES = [
    ("forward", training_ops, "bare_call"),
    ("forward", training_ops, "_forward_launches"),
    ("backward", training_ops, "_backward_launches"),
    ("paged", serving, "_launches"),
]


@contextlib.contextmanager
def counted_launches():
    """Yields a Counter of "forward", "backward" and "paged". Every launch looks up its params exactly once."""
    counts = collections.Counter()

    def counting(kind, find):
        def counted(*arguments):
            counts[kind] += 1
            return find(*arguments)

        return counted

    with contextlib.ExitStack() as stack:
        for kind, module, name in _PLACES:
            stack.enter_context(mock.patch.object(module, name, counting(kind, getattr(module, name))))
        yield counts
