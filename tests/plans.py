"""Looks inside plans: a public one's atoms, and all that the planner writes for an H100."""

import torch

from atomattn import _C, params, planning

H100 = {"num_sm": 132, "bytes_per_us": 3e6}


def atoms_of(plan):
    return [atom for chain in planning.read_chains(plan.spec, plan.workspace) for atom in chain]


class Planned:
    """A plan for an H100, made in dirty memory."""

    def __init__(self, spec, offsets, kv_lens, device="cpu", table=None):
        plan = params.plan_params(spec, torch.device("cpu"))
        plan.num_sm, plan.rates.bytes_per_us = H100.values()
        memory = torch.empty(_C.Workspace(plan).bytes, dtype=torch.uint8, device=device)
        plan.workspace = memory.data_ptr()
        self.layout = layout = _C.Workspace(plan)
        memory[: layout.partial_stats - layout.schedule] = 0xAB

        if table is None:
            table = torch.arange(len(kv_lens), device=device)[:, None].expand(-1, spec.max_columns)
        metadata = torch.tensor(offsets, device=device), torch.tensor(kv_lens, device=device), table
        if memory.is_cuda:
            _C.plan_on_device(plan, params.paged_batch(*metadata), memory.get_device(), 0)
        else:
            _C.plan_on_host(plan, params.paged_batch(*metadata))
        self.memory = memory[: layout.partial_stats - layout.schedule].cpu()
        self.chains = _C.read_chains(self.memory.data_ptr(), self.memory.data_ptr() + layout.atoms - layout.schedule)
        self.atoms = [atom for chain in self.chains for atom in chain]

    def between(self, first, end):
        return self.memory[
            getattr(self.layout, first) - self.layout.schedule : getattr(self.layout, end) - self.layout.schedule
        ]


def offsets_of(q_lens):
    return [0, *torch.tensor(q_lens).cumsum(0).tolist()]


def visible(spec, position, num_keys):
    right = 0 if spec.causal else spec.window_right
    begin = 0 if spec.window_left < 0 else max(0, position - spec.window_left)
    end = num_keys if right < 0 else min(num_keys, position + right + 1)
    if spec.chunk:
        start = position // spec.chunk * spec.chunk
        begin, end = max(begin, start), min(end, start + spec.chunk)
    return range(begin, end)


def keys_in(atoms):
    return sum(atom.key_end - atom.key_begin for atom in atoms)
