"""What the benchmarks' commands share: choosing workloads and contenders, and printing a table."""

import argparse
import importlib.util
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch


class Named(Protocol):
    @property
    def name(self) -> str: ...


Workload = TypeVar("Workload", bound=Named)


@dataclass(frozen=True)
class Contender:
    name: str
    module: str  # A top-level module that only this library installs.

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="workloads whose names contain TEXT")
    return parser


def start(parser: argparse.ArgumentParser, only: Sequence[str], workloads: Sequence[Workload]) -> list[Workload]:
    """Names the GPU and returns the chosen workloads. Exits if either is missing."""
    chosen = [workload for workload in workloads if any(text in workload.name for text in only)]
    if not chosen:
        parser.error(f"--only matches none of: {', '.join(workload.name for workload in workloads)}")
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs an NVIDIA GPU. examples/demo.py also runs on a CPU.")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    return chosen


def add_random_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--random", type=int, metavar="COUNT", help="races the first COUNT random workloads instead")


def summarise(title: str, ratios: Mapping[str, float | None]) -> None:
    """Prints the geometric mean of the workloads' ratios, and the lowest ones."""
    if known := sorted((ratio, name) for name, ratio in ratios.items() if ratio):
        print(f"{title}: a geometric mean of {statistics.geometric_mean(ratio for ratio, _ in known):.2f}. The lowest:")
        print(*(f"  {ratio:.2f} {name}" for ratio, name in known[:5]), sep="\n")


def table_row(name: str, cells: Sequence[str], width: int = 14) -> str:
    return f"{name:<26}" + "".join(f"{cell:>{width}}" for cell in cells)
