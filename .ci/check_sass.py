"""Prints each kernel's registers and math loops, and fails if a math loop touches local memory.

A math loop is a loop that holds tensor-core instructions and no other such loop. An attention kernel also fails if it
lacks the tensor-core instruction of its architecture.
"""

import argparse
import importlib.metadata
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import networkx

MATH_OF_ARCH = {"sm_80": "HMMA", "sm_90a": "HGMMA"}
MATH = set(MATH_OF_ARCH.values())
ATTENTION = re.compile(r"\b(forward|backward|side_by_side)_kernel\b")
LOCAL = {"LDL", "STL"}
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([A-Z0-9_]+)\S*?(?:\s+([^;]*?))?\s*;")


class Instruction(NamedTuple):
    guard: str
    opcode: str
    operands: str


@dataclass
class Kernel:
    name: str
    arch: str
    registers: int
    code: dict[int, Instruction]

    def count(self, opcodes: set[str], addresses: Iterable[int]) -> int:
        return sum(self.code[address].opcode in opcodes for address in addresses)


def read_kernels(path: str) -> Iterator[Kernel]:
    # cuobjdump calls nvdisasm, which installs beside it.
    tools = importlib.metadata.distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin")
    command = [f"{tools}/cuobjdump", "--dump-resource-usage", "--dump-sass", path]
    dump = subprocess.check_output(command, env={**os.environ, "NVDISASM_PATH": str(tools)}, text=True)
    for arch, cubin in sections(r"^arch = (\w+)", dump):
        registers = dict(re.findall(r"Function (\S+):\s+REG:(\d+)", cubin))
        for symbol, listing in sections(r"Function : (\S+)", cubin):
            code = {int(address, 16): Instruction(*fields) for address, *fields in INSTRUCTION.findall(listing)}
            name = subprocess.check_output(["c++filt", "--no-params", symbol], text=True).strip()
            yield Kernel(re.sub(r"\w+::", "", name), arch, int(registers[symbol]), code)


def sections(heading: str, text: str) -> Iterator[tuple[str, str]]:
    """The group that each heading captures, with the text up to the next heading."""
    pieces = re.split(heading, text, flags=re.MULTILINE)
    return zip(pieces[1::2], pieces[2::2], strict=True)


def control_flow(code: dict[int, Instruction]) -> networkx.DiGraph:
    flow = networkx.DiGraph()
    for (address, (guard, opcode, operands)), following in zip(code.items(), list(code)[1:], strict=False):
        *conditions, target = operands.split(",")
        if opcode == "BRA":
            flow.add_edge(address, int(target, 16))
        if guard or conditions or opcode not in ("BRA", "EXIT", "RET"):
            flow.add_edge(address, following)
    return flow


def math_loops(kernel: Kernel, flow: networkx.DiGraph, region: Iterable[int]) -> Iterator[set[int]]:
    """Loops are cycles of the control flow: a backward branch may be just the return from a wait placed out of line."""
    for loop in networkx.strongly_connected_components(flow.subgraph(region).copy()):
        if len(loop) > 1 and kernel.count(MATH, loop):
            head = min((address for address in loop if not loop.issuperset(flow.pred[address])), default=min(loop))
            yield from list(math_loops(kernel, flow, loop - {head})) or [loop]


def check(kernel: Kernel) -> bool:
    """Prints the kernel's line, and says whether it passes."""
    loops = sorted(math_loops(kernel, control_flow(kernel.code), kernel.code), key=min)
    described = [
        f"{min(loop):#x}: {len(loop)} ({kernel.count(MATH, loop)} mma, {kernel.count(LOCAL, loop)} local)"
        for loop in loops
    ]
    # Math outside every loop would mean that the branches were misread, and that nothing was checked.
    missed = kernel.count(MATH, kernel.code) and not loops
    lacks_math = ATTENTION.search(kernel.name) and not kernel.count({MATH_OF_ARCH[kernel.arch]}, kernel.code)
    passed = not missed and not lacks_math and not any(kernel.count(LOCAL, loop) for loop in loops)
    print(
        f"{'ok  ' if passed else 'FAIL'} {kernel.arch} {kernel.name}: {kernel.registers} registers, "
        f"{len(kernel.code)} instructions ({kernel.count(LOCAL, kernel.code)} local); "
        f"math loops: {', '.join(described) or 'none found'}"
        + (f"; no {MATH_OF_ARCH[kernel.arch]}" if lacks_math else "")
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", nargs="+", help="shared libraries or object files")
    kernels = [kernel for path in parser.parse_args().binaries for kernel in read_kernels(path)]
    results = [check(kernel) for kernel in kernels]
    if not any(ATTENTION.search(kernel.name) for kernel in kernels):
        sys.exit("no attention kernels were found")
    if not all(results):
        sys.exit(f"{results.count(False)} of {len(results)} kernels failed")


if __name__ == "__main__":
    main()
