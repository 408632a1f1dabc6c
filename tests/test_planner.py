"""Properties of the real planner, on the host and on the GPU, over seeded random batches."""

import heapq
import math
import random
from collections import defaultdict

import pytest
import torch
from plans import Planned, keys_in, offsets_of, visible

from atomattn import _C, params, planning
from atomattn.params import PlanSpec


def random_batch(seed):
    rng = random.Random(seed)
    requests = rng.choice([1, 2, 5, 30, 200, 900])
    longest = rng.choice([40, 700, 9000] if requests > 30 else [40, 700, 9000, 150_000])
    prefills = rng.choice([0, 0, 3 / requests, 1 if requests <= 30 else 0.05])
    q_lens = [rng.randint(9, 700) if rng.random() < prefills else rng.choice([0, 1, 1, 1, 4]) for _ in range(requests)]
    kv_lens = [rng.choice([-1, 0, 3]) if rng.random() < 0.1 else q + rng.randint(0, longest) for q in q_lens]
    heads_kv, page_size = rng.choice([1, 2, 8]), rng.choice([1, 7, 16, 24, 256])
    spec = PlanSpec(
        "table",
        max_requests=requests + rng.choice([0, 9]),
        max_tokens=sum(q_lens) + rng.choice([0, 500]),
        max_columns=max(kv_lens) // page_size + 2,
        heads_q=heads_kv * rng.choice([1, 4, 7, 16]),
        heads_kv=heads_kv,
        head_dim=rng.choice([64, 128, 192, 256]),
        head_dim_v=64,
        page_size=page_size,
        causal=rng.random() < 0.7,
        window_left=rng.choice([-1, -1, 0, 127, 2000]),
        window_right=rng.choice([-1, -1, 0, 50]),
        chunk=rng.choice([0, 0, 0, 1, 100, 8192]),
    )
    return spec, q_lens, kv_lens


def parts_by_rows(atoms):
    parts = defaultdict(list)
    for atom in atoms:
        parts[atom.request.first_token, atom.kv_head, atom.first_row, atom.num_rows].append(atom)
    return {rows: sorted(group, key=lambda atom: atom.part) for rows, group in parts.items()}


@pytest.mark.parametrize("seed", range(120))
def test_every_visible_pair_is_in_exactly_one_atom(device, seed):
    spec, q_lens, kv_lens = random_batch(seed)
    offsets, group = offsets_of(q_lens), spec.heads_q // spec.heads_kv
    planned = Planned(spec, offsets, kv_lens, device)
    lengths = {first: (q, max(kv, 0)) for first, q, kv in zip(offsets, q_lens, kv_lens, strict=False) if q}

    rows_done, partial_rows = defaultdict(int), []
    arrivals = planned.between("arrivals", "partial_stats").view(torch.int32)
    for (first_token, kv_head, first_row, num_rows), parts in sorted(parts_by_rows(planned.atoms).items()):
        assert first_row == rows_done[first_token, kv_head]
        rows_done[first_token, kv_head] += num_rows
        assert [(atom.part, atom.num_parts) for atom in parts] == [(i, len(parts)) for i in range(len(parts))]
        assert [atom.key_begin for atom in parts[1:]] == [atom.key_end for atom in parts[:-1]]
        tokens, keys = lengths[first_token]
        assert all(0 <= atom.key_begin <= atom.key_end <= keys for atom in parts)
        assert {(atom.request.first_position, atom.request.num_keys) for atom in parts} == {(keys - tokens, keys)}
        for token in range(first_row // group, (first_row + num_rows - 1) // group + 1):
            seen = visible(spec, keys - tokens + token, keys)
            assert not seen or (parts[0].key_begin <= seen.start and seen.stop <= parts[-1].key_end)
        if len(parts) > 1:
            (first,) = {atom.first_partial for atom in parts}
            partial_rows.append((first, first + len(parts) * num_rows))
            assert not arrivals[first : first + num_rows].any()

    assert rows_done == {(first, head): q * group for first, (q, _) in lengths.items() for head in range(spec.heads_kv)}
    ends = [end for rows in sorted(partial_rows) for end in rows]
    assert ends == sorted(ends)
    assert max(ends, default=0) <= len(arrivals)
    covered = planned.between("covered", "block_table")[: spec.max_tokens].tolist()
    assert covered == [1] * offsets[-1] + [0] * (spec.max_tokens - offsets[-1])


@pytest.mark.parametrize("seed", range(20))
def test_junk_metadata_stays_inside_the_tensors(device, seed):
    rng = random.Random(seed)
    spec = PlanSpec("table", 40, 900, 50, 8, 2, 128, 128, 16)
    junk = [-(2**40), -1, 0, 899, 900, 901, 2**31 - 1, 2**40]
    offsets, kv_lens = ([rng.choice([*junk, *rng.sample(range(900), 9)]) for _ in range(n)] for n in (41, 40))
    planned = Planned(spec, offsets, kv_lens, device)
    assert 0 < len(planned.atoms) <= planned.layout.max_atoms
    for atom in planned.atoms:
        assert 0 <= atom.request.first_token <= 900 - (atom.first_row + atom.num_rows + 3) // 4
        assert 0 <= atom.key_begin <= atom.key_end <= atom.request.num_keys <= 50 * 16


def llama_plan(q_lens, kv_lens, heads_kv=8):
    spec = PlanSpec("table", len(q_lens), sum(q_lens), max(kv_lens) // 16 + 1, 4 * heads_kv, heads_kv, 128, 128, 16)
    return Planned(spec, offsets_of(q_lens), kv_lens)


def test_uneven_decodes_are_shared_evenly():
    shares = [keys_in(chain) for chain in llama_plan([1] * 32, [100_000] + [2000] * 31).chains]
    assert len(shares) == 132
    assert max(shares) < 1.05 * sum(shares) / 132


def test_a_few_rows_over_many_keys_are_split_for_one_wave():
    atoms = llama_plan([64], [60_000], heads_kv=1).atoms
    assert not any(atom.is_narrow for atom in atoms)
    assert len(atoms) <= 132
    assert max(keys_in([atom]) for atom in atoms) <= 60_000 / 20


@pytest.mark.parametrize(("tokens", "keys"), [(329, 913), (477, 2761)])
def test_a_split_does_not_spill_a_few_atoms_into_a_second_wave(tokens, keys):
    spec = PlanSpec("table", 1, tokens, keys // 16 + 1, 16, 16, 128, 128, 16)
    assert len(Planned(spec, [0, tokens], [keys]).atoms) <= 132


def test_a_mixed_batch_starts_both_kinds_at_once():
    first_wave = [chain[0].is_narrow for chain in llama_plan([1] * 100 + [2048], [2000] * 100 + [6000]).chains[:132]]
    assert 20 < sum(first_wave) < 112


def test_the_sms_finish_a_prefill_together():
    atoms = llama_plan([500, 4000, 900, 3000], [500, 4000, 900, 3000]).atoms
    assert all(atom.num_parts == 1 for atom in atoms)
    ends = [0] * 132
    for atom in atoms:
        heapq.heapreplace(ends, ends[0] + math.ceil(keys_in([atom]) / 128))
    assert max(ends) <= 1.02 * sum(ends) / 132


def test_a_small_call_needs_a_small_workspace():
    plan = params.plan_params(PlanSpec("packed", 1, 64, 0, 1, 1, 128, 128, 64), torch.device("cpu"))
    plan.num_sm = 132
    assert _C.Workspace(plan).bytes < 200_000


def test_the_workspace_grows_linearly():
    def size(scale):
        return planning.workspace_bytes(
            PlanSpec("table", 256 * scale, 8192 * scale, 512, 32, 8, 128, 128, 16), torch.device("cpu")
        )

    assert size(100) - size(10) <= 10.01 * (size(10) - size(1))
