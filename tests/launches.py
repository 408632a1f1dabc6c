"""Watches the calls that reach a backend, as to show that a client's attention really ran here."""

import collections
import contextlib

from atomattn.backends import choice


def watched_launches(watch):
    """Inside, `watch(kind, arguments)` comes before each launch. The kinds are "forward", "backward" and "paged"."""

    def watching(kind, prepare):
        def prepare_watched(*layout):
            launch = prepare(*layout)

            def launch_watched(*arguments):
                watch(kind, arguments)
                return launch(*arguments)

            return launch_watched

        return prepare_watched

    return choice.wrapped_by(lambda _, backend: backend._make(map(watching, ("forward", "backward", "paged"), backend)))


@contextlib.contextmanager
def counted_launches():
    """Yields a Counter of the kinds."""
    counts = collections.Counter()
    with watched_launches(lambda kind, _: counts.update([kind])):
        yield counts
