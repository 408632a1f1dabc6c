"""Counts the calls that reach a backend, to show that a client's attention really ran here."""

import collections
import contextlib

from atomattn.backends import choice


@contextlib.contextmanager
def counted_launches():
    """Yields a Counter of "forward", "backward" and "paged"."""
    counts = collections.Counter()

    def counting(kind, prepare):
        def prepare_counted(*layout):
            launch = prepare(*layout)

            def launch_counted(*arguments):
                counts[kind] += 1
                return launch(*arguments)

            return launch_counted

        return prepare_counted

    def wrap(_, implementation):
        return implementation._make(map(counting, ("forward", "backward", "paged"), implementation))

    with choice.wrapped_by(wrap):
        yield counts
