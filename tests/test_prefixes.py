"""Shared prefixes: what the planner finds in random trees, and the results."""

import random
from collections import defaultdict

import pytest
import torch
from accuracy import assert_same_bits
from batches import share_pages, shared_batch
from plans import Planned, keys_in, offsets_of, visible
from problems import KERNEL_SIZES

import atomattn
from atomattn import planning
from atomattn.params import PlanSpec


def random_paths(rng, requests, page_size):
    """Paths through a random tree, in any order. Some end inside a node."""
    depth, fan, lengths, paths = rng.randint(1, 6), rng.choice([1, 2, 3, 9]), {}, []
    for _ in range(requests):
        choices = tuple(rng.randrange(fan) for _ in range(rng.choice([depth, depth, rng.randint(0, depth)])))
        names = [choices[: level + 1] for level in range(len(choices))]
        path = [(name, lengths.setdefault(name, rng.choice([30, 300, 1000, 5000]) // page_size)) for name in names]
        if path and rng.random() < 0.1:
            name, pages = path.pop()
            path.append(((name, "start"), pages // 2) if rng.random() < 0.5 else (name, pages))
        paths.append(path)
    return paths


def planned_tree(spec, q_lens, kv_lens, paths, device="cpu", dtype=torch.int32):
    table = torch.arange(len(q_lens) * spec.max_columns).view(len(q_lens), -1).to(dtype)
    share_pages(table, paths)
    return Planned(spec, offsets_of(q_lens), kv_lens, device, table.to(device)), table


def random_tree(seed, device):
    rng = random.Random(seed)
    requests, page_size, heads_kv = (
        rng.choice([2, 3, 20, 150, 500]),
        rng.choice([7, 16, 48, 256]),
        rng.choice([1, 2, 8]),
    )
    paths = random_paths(rng, requests, page_size)
    q_lens = [rng.choice([0, 90]) if rng.random() < 0.05 else rng.choice([1, 1, 1 + seed % 8]) for _ in paths]
    own_keys = [rng.choice([-20, 0, 1, rng.randint(0, 600)]) for _ in paths]
    kv_lens = [
        page_size * sum(n for _, n in path) + q + own for path, q, own in zip(paths, q_lens, own_keys, strict=True)
    ]
    heads = heads_kv * rng.choice([1, 4, 7]), heads_kv
    spec = PlanSpec("table", requests, sum(q_lens), max(kv_lens) // page_size + 9, *heads, 128, 128, page_size)
    spec = spec._replace(window_left=rng.choice([-1, -1, -1, 4000]), chunk=rng.choice([0, 0, 0, 8192]))
    planned, table = planned_tree(spec, q_lens, kv_lens, paths, device, rng.choice([torch.int32, torch.int64]))
    return spec, q_lens, kv_lens, planned, table


@pytest.mark.parametrize("seed", range(60))
def test_every_key_of_a_sharer_is_in_exactly_one_part(device, seed):
    spec, q_lens, kv_lens, planned, table = random_tree(seed, device)
    group, offsets = spec.heads_q // spec.heads_kv, offsets_of(q_lens)
    request_of = [request for request, tokens in enumerate(q_lens) for _ in range(tokens)]
    listed = planned.between("sharers", "arrivals").view(torch.int32).view(-1, 4).tolist()
    arrivals = planned.between("arrivals", "partial_stats").view(torch.int32)
    assert len(planned.atoms) <= planned.layout.max_atoms

    # The first and the last KV head stand for the others.
    ranges, parts, sharers, scratch, agreed = defaultdict(list), defaultdict(set), {}, set(), set()
    for atom in planned.atoms:
        if atom.num_parts > 1 and not atom.is_shared:
            scratch.add((atom.first_partial, atom.first_partial + atom.num_parts * atom.num_rows))
        if 0 < atom.kv_head < spec.heads_kv - 1:
            continue
        for row in range(atom.first_row, atom.first_row + atom.num_rows):
            token = atom.request.first_token + row // group
            if atom.has_sharers:
                sharer = listed[atom.first_sharer + row // group]
                assert atom.is_shared or sharer[0] == token
                token = sharer[0]
                assert sharers.setdefault(token, sharer) == sharer
                parts[token, atom.kv_head, row % group].add(atom.part if atom.is_shared else sharer[3] - 1)
            if atom.is_shared:
                agreed.add((request_of[token], atom.request.first_page // spec.max_columns, atom.request.num_keys))
                assert atom.key_end <= atom.request.num_keys
            ranges[token, atom.kv_head, row % group].append((atom.key_begin, atom.key_end, atom.is_shared))

    assert len(ranges) == offsets[-1] * min(spec.heads_kv, 2) * group
    for request, leader, keys in agreed:
        assert keys % spec.page_size == 0
        assert torch.equal(*table[[request, leader], : keys // spec.page_size])
    for (token, *head), found in ranges.items():
        request = request_of[token]
        keys = max(kv_lens[request], 0)
        position = keys - offsets[request + 1] + token
        seen, found = visible(spec, position, keys), sorted(found)
        assert [begin for begin, *_ in found[1:]] == [end for _, end, _ in found[:-1]]
        assert not seen or (found[0][0] <= seen.start and seen.stop <= found[-1][1])
        shared = [(begin, end) for begin, end, is_shared in found if is_shared]
        assert all(seen.start <= begin < end <= seen.stop for begin, end in shared)
        if shared:
            assert sharers[token][1::2] == [position, len(shared) + 1]
            assert parts[(token, *head)] == set(range(len(shared) + 1))

    for _, _, first, num_parts in sharers.values():
        scratch.add((first, first + num_parts * spec.heads_q))
        assert not arrivals[first : first + spec.heads_q].any()
    ends = [end for rows in sorted(scratch) for end in rows]
    assert ends == sorted(ends)
    assert max(ends, default=0) <= len(arrivals)


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(20))
def test_chance_does_not_change_the_parts(seed):
    first, second = (
        sorted((a.is_shared, a.kv_head, a.num_rows, a.key_begin, a.key_end, a.part) for a in planned.atoms)
        for planned in (random_tree(seed, "cuda")[3] for _ in range(2))
    )
    assert first == second


def llama_tree(paths, own_keys=100, q_len=1, **changes):
    kv_lens = [16 * sum(pages for _, pages in path) + own_keys for path in paths]
    spec = PlanSpec("table", len(paths), q_len * len(paths), max(kv_lens) // 16 + 1, 32, 8, 128, 128, 16)
    return planned_tree(spec._replace(**changes), [q_len] * len(paths), kv_lens, paths)[0]


def test_a_nested_tree_in_any_order_is_read_once():
    paths = [[("system", 64), (("task", i % 2), 100), (("document", i % 4), 200)] for i in range(32)]
    random.Random(0).shuffle(paths)
    assert keys_in(llama_tree(paths).atoms) == 8 * (16 * (64 + 2 * 100 + 4 * 200) + 32 * 100)


def test_pairs_of_requests_share():
    atoms = llama_tree([[(i // 2, 96)] for i in range(64)]).atoms
    assert keys_in(atoms) == 8 * (32 * 96 * 16 + 64 * 100)


def test_a_long_prefix_is_split_for_one_wave():
    chains = llama_tree([[("document", 1030)]] * 32, own_keys=300).chains
    assert 50 < sum(chain[0].is_shared for chain in chains) == sum(chain[0].is_shared for chain in chains[:132])


@pytest.mark.parametrize(
    ("paths", "changes"),
    [
        ([[("short", 4)]] * 64, {}),
        ([[("few", 32)]] * 2, {}),
        ([[("cut", 500)]] * 64, {"window_left": 4095}),
        ([[(i // 2, 96)] for i in range(64)], {"kv_element_bytes": 1}),
        ([[("off", 500)]] * 64, {"shares_prefixes": False}),
        ([[(i, 1), ("later", 500)] for i in range(64)], {}),
    ],
    ids=["short", "few", "window", "fp8-pairs", "off", "different-start"],
)
def test_nothing_is_shared_where_it_cannot_or_does_not_pay(paths, changes):
    assert not any(atom.has_sharers for atom in llama_tree(paths, **changes).atoms)


def test_fewer_requests_share_when_slots_run_short():
    atoms = llama_tree([[("system", 128)]] * 600, q_len=8).atoms
    assert 100 < len({atom.request.first_token for atom in atoms if atom.is_narrow and atom.has_sharers}) < 600


def sharing_plan(batch, **options):
    plan = batch.plan(**options)
    assert any(chain[0].is_shared for chain in planning.read_chains(plan.spec, plan.workspace))
    return plan


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prefills": (40, 130)},
        {"page_size": 1, "heads": (7, 1), "head_dim": 256},
        {"page_size": 48, "causal": False, "q_lens": (8,)},
        {"page_size": 256, "heads": (4, 4), "own": 3, "dtype": torch.float16},
    ],
    ids=["decodes", "prefills", "pages-of-1", "speculative", "long-suffixes"],
)
def test_results_are_accurate_and_repeat(device, options):
    batch = shared_batch(device, **options)
    plan = sharing_plan(batch)
    result = batch.attend(plan)
    batch.check(*result)
    for again in (plan, batch.plan()) if device.type == "cuda" else ():
        assert_same_bits(batch.attend(again), result)


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", KERNEL_SIZES, ids=lambda sizes: f"d{sizes[0]}_{sizes[1]}")
def test_every_kernel(dtype, sizes):
    batch = shared_batch(torch.device("cuda"), dtype=dtype, head_dim=sizes[0], head_dim_v=sizes[1], prefills=(200,))
    batch.check(*batch.attend(sharing_plan(batch)))


def test_with_score_variants(device):
    batch = shared_batch(device)
    slopes, sinks = torch.logspace(-3.5, -1, 8, device=device), torch.randn(8, device=device) + 3
    scoring = {"alibi_slopes": slopes, "sinks": sinks, "softcap": 5.0}
    batch.check(*batch.attend(sharing_plan(batch), **scoring), **scoring)


def test_with_an_fp8_cache(device):
    batch = shared_batch(device)
    batch.k_cache, batch.v_cache = (x.to(torch.float8_e4m3fn) for x in (batch.k_cache, batch.v_cache))
    scales = {"k_scale": torch.tensor([0.5, 1.5], device=device), "v_scale": 3.0}
    batch.check(*batch.attend(sharing_plan(batch), **scales), **scales)


def test_requests_whose_window_has_moved_on_keep_their_own_keys(device):
    batch = shared_batch(device)
    batch.window = int(batch.kv_lens.max()) - 50, 0
    batch.check(*batch.attend(sharing_plan(batch)))


def test_q_may_end_before_the_sharers_do(device):
    batch = shared_batch(device)
    plan = sharing_plan(batch)
    whole, short = (atomattn.paged_attention(q, *batch.tensors[1:], plan) for q in (batch.q, batch.q[:5]))
    assert_same_bits(short, whole[:5])
    assert_same_bits(atomattn.paged_attention(*batch.tensors, plan), whole)


@pytest.mark.cuda
def test_a_graph_follows_the_tree_as_it_changes():
    batch = shared_batch(torch.device("cuda"))
    plan, shared_table = sharing_plan(batch), batch.block_table.clone()
    batch.attend(plan)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan.update_if_changed(*batch.metadata)
        result = atomattn.paged_attention(*batch.tensors, plan, return_lse=True)
    # The same lengths, but each request reads the first page of the stranger or of the others in a place of its own.
    apart = shared_table.clone()
    apart[range(len(apart)), range(len(apart))] = shared_table[:, 0].max()
    for table in (shared_table, apart, apart, shared_table):
        batch.block_table.copy_(table)
        graph.replay()
        batch.check(*result)
