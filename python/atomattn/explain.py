"""Describes a plan's atoms in words, and draws them on a timeline of the SMs."""

import heapq
from collections import deque
from collections.abc import Sequence

from atomattn import _C

_WIDTH, _MOST_LINES = 100, 33
_MARKS = {"narrow": "n", "wide": "W", "shared": "S"}

Chain = Sequence[_C.Atom]
# When an atom ends, and its kind.
Run = tuple[float, str]


def kind_of(atom: _C.Atom) -> str:
    return "narrow" if atom.is_narrow else "shared" if atom.is_shared else "wide"


def summary(chains: Sequence[Chain]) -> str:
    atoms = [atom for chain in chains for atom in chain]
    narrow, split = sum(atom.is_narrow for atom in atoms), sum(atom.num_parts > 1 for atom in atoms)
    text = f"{len(atoms)} atoms: {len(atoms) - narrow} wide and {narrow} narrow; {split} hold a part of their keys"
    shared = sum(atom.is_shared for atom in atoms)
    return f"{text}, {shared} of them for several requests" if shared else text


def explain(params: _C.PlanParams, chains: Sequence[Chain], num_ctas: int) -> str:
    lines = [summary(chains), f"{'kind':8}{'atoms':>8}{'rows':>14}{'keys':>18}{'keys read':>14}"]
    for kind in _MARKS:
        if atoms := [atom for chain in chains for atom in chain if kind_of(atom) == kind]:
            rows, keys = [atom.num_rows for atom in atoms], [atom.key_end - atom.key_begin for atom in atoms]
            lines.append(f"{kind:8}{len(atoms):8}{_extent(rows):>14}{_extent(keys):>18}{sum(keys):14}")
    if num_ctas:
        lines += ["", *_timeline(_simulate(params, chains, num_ctas))]
    return "\n".join(lines)


def _extent(values: Sequence[int]) -> str:
    return str(values[0]) if min(values) == max(values) else f"{min(values)} to {max(values)}"


def _simulate(params: _C.PlanParams, chains: Sequence[Chain], num_ctas: int) -> list[list[Run]]:
    """Each CTA starts with a chain, and then draws from the queue of that kind before the other."""
    is_crowded = sum(chain[0].is_narrow or chain[0].is_shared for chain in chains[:num_ctas]) > params.num_sm // 2
    queues = {narrow: deque(x for x in chains[num_ctas:] if x[0].is_narrow == narrow) for narrow in (True, False)}
    runs: list[list[Run]] = [[] for _ in range(num_ctas)]
    free = [(0.0, cta) for cta in range(num_ctas)]
    while free:
        time, cta = heapq.heappop(free)
        first_kind = chains[cta][0].is_narrow
        queue = queues[first_kind] or queues[not first_kind]
        if runs[cta] and not queue:
            continue
        for atom in queue.popleft() if runs[cta] else chains[cta]:
            time += _C.atom_us(params, atom, is_crowded and kind_of(atom) != "wide")
            runs[cta].append((time, kind_of(atom)))
        heapq.heappush(free, (time, cta))
    return runs


def _timeline(runs: Sequence[Sequence[Run]]) -> list[str]:
    total, step = max(own[-1][0] for own in runs), -(-len(runs) // _MOST_LINES)
    legend = ", ".join(f"{mark} {kind}" for kind, mark in _MARKS.items())
    lines = [f" CTA  0 to about {total:.0f} us by the cost model ({legend}; | ends an atom)"]
    for cta in range(0, len(runs), step):
        line = ""
        for end, kind in runs[cta]:
            width = round(_WIDTH * end / total) - len(line)
            line += _MARKS[kind] * width if width < 3 else _MARKS[kind] * (width - 1) + "|"
        lines.append(f"{cta:4}  {line}")
    return lines
