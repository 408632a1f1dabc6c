"""Holds random calls to the accuracy rule, for a range of seeds. Several processes can share a range by its step."""

import argparse
import collections
import re
import sys
import threading
import time
import warnings

import torch
from fuzz_cases import draw


def run(seeds, device, *, backend=None, only="", seconds=float("inf")):
    """Prints each failure, and returns their number."""
    counts, deadline = collections.Counter(passed=0, failed=0), time.monotonic() + seconds
    for case in map(draw, seeds):
        if time.monotonic() > deadline:
            print(f"Out of time before seed {case.seed}.")
            break
        if not re.search(only, str(case)):
            continue
        alarm = threading.Timer(10, print, [f"SLOW {case} has run for 10 s: {case.drawn}"], {"flush": True})
        alarm.start()
        try:
            case.check(device, backend)
            counts.update(["passed", type(case).__name__.lower()])
        except Exception as error:
            counts["failed"] += 1
            print(f"FAILED {case} {type(error).__name__}: {error}\n    {case.drawn}", flush=True)
            if isinstance(error, torch.AcceleratorError):
                break  # The process has lost its GPU.
        finally:
            alarm.cancel()
    print(", ".join(f"{count} {name}" for name, count in counts.items()), flush=True)
    return counts["failed"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int, nargs="?", help="without it, only the first seed runs")
    parser.add_argument("step", type=int, nargs="?", default=1)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend", help="in place of the default; DeepSpeed's call takes none")
    parser.add_argument(
        "--only",
        default="",
        help="a regular expression for names such as 7-paged-cute-float16-d64_64. 'cute' leaves out what needs Triton",
    )
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stops after this long")
    options = vars(parser.parse_args())
    start, stop, step = (options.pop(name) for name in ("start", "stop", "step"))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # Dirty memory makes torch warn of operations that are not deterministic.
    sys.exit(run(range(start, start + 1 if stop is None else stop, step), **options) > 0)


if __name__ == "__main__":
    main()
