"""Chunks, spans, tree masks, batch invariance and the other options of a plan."""

import pytest
import torch
from accuracy import assert_same_bits
from batches import make_batch, make_batch_from_sequence, random_spans, random_trees, share_pages
from plans import atoms_of

import atomattn
from atomattn import planning

MIXED = [(1, 700), (3, 300), (0, 0), (150, 150), (70, 601), (8, 1500), (5, 2)]
BANDS = [{}, {"window": (40, 0)}, {"chunk": 96}, {"causal": False, "window": (3, 1)}]


@pytest.mark.parametrize(
    "band", [{"chunk": 1}, {"chunk": 100, "causal": False}, {"chunk": 256, "window": (99, 0)}], ids=str
)
def test_chunk(device, band):
    batch = make_batch(MIXED, device, **band)
    batch.check(*batch.attend())


@pytest.mark.parametrize("band", BANDS, ids=str)
def test_spans(device, band):
    batch = make_batch(MIXED, device, spans=random_spans(MIXED, device), **band)
    batch.check(*batch.attend())


def test_spans_hold_for_one_batch_and_are_copied(device):
    batch = make_batch(MIXED, device, spans=random_spans(MIXED, device))
    plan, spans = batch.plan(), random_spans(MIXED, device, seed=1)
    batch.extras["spans"] = spans.clone()
    plan.update(*batch.metadata, spans=spans.int())
    spans.zero_()
    batch.check(*batch.attend(plan))
    plan.update(*batch.metadata)
    batch.extras.clear()
    batch.check(*batch.attend(plan))


TREES = [(7, 700), (1, 90), (40, 1030), (0, 0), (70, 260), (8, 8), (100, 400), (33, 33)]


@pytest.mark.parametrize("band", [{}, {"window": (2, 0)}, {"window": (200, 0)}, {"chunk": 64}], ids=str)
def test_tree_mask(device, band):
    batch = make_batch(TREES, device, tree_mask=random_trees(TREES, 70, device), **band)
    batch.check(*batch.attend())


@pytest.mark.parametrize("window", [None, (5, 0)])
def test_a_node_gives_what_decoding_its_path_does(device, window):
    cached, nodes = 50, 12
    tree = random_trees([(nodes, 0)], nodes, device)
    q, k, v = (torch.randn(cached + nodes, heads, 64, dtype=torch.float16, device=device) for heads in (4, 2, 2))
    batch = make_batch_from_sequence([(nodes, cached + nodes)], q, k, v, window=window, tree_mask=tree)
    out, lse = batch.attend()
    for node, ancestors in enumerate(tree):
        path = sorted(ancestors.nonzero()[:, 0].tolist(), key=lambda other: int(tree[other].sum()))
        tokens = [*range(cached), *(cached + other for other in path)]
        alone = make_batch_from_sequence([(1, len(tokens))], q[tokens], k[tokens], v[tokens], window=window)
        alone.check(out[node : node + 1], lse[:, node : node + 1])


def test_trees_share_their_prompt(device):
    requests = [(6, 4000 + 9 * i) for i in range(6 if device.type == "cpu" else 96)]
    batch = make_batch(requests, device, tree_mask=random_trees(requests, 6, device))
    share_pages(batch.block_table, [[("prompt", 240)]] * len(requests))
    plan = batch.plan()
    assert any(atom.is_shared for atom in atoms_of(plan))
    batch.check(*batch.attend(plan))


@pytest.mark.parametrize(("band", "page_size"), [({}, 16), ({"window": (150, 0)}, 16), ({"chunk": 200}, 1)], ids=str)
def test_batch_invariant_gives_a_token_the_same_bits_in_any_batch(device, band, page_size):
    length = 530 if device.type == "cpu" else 5000
    q, k, v = (torch.randn(length, heads, 128, dtype=torch.bfloat16, device=device) for heads in (6, 2, 2))
    k[length // 2] *= 30  # It moves the base of some rows' softmax.

    def attend(requests, **capacity):
        batch = make_batch_from_sequence(requests, q, k, v, page_size=page_size, **band)
        return batch, batch.attend(batch.plan(batch_invariant=True, **capacity))

    prefill, (out, lse) = attend([(length, length)])
    prefill.check(out, lse)
    for requests in ([(1, length)], [(1, 1), (1, 129), (77, 333), (3, 513), (200, length - 9), (1, length - 1)]):
        tokens = [token for count, end in requests for token in range(end - count, end)]
        assert_same_bits(attend(requests, max_tokens=999, sm_margin=3)[1], (out[tokens], lse[:, tokens]))


@pytest.mark.parametrize("sm_margin", [5, 14])
def test_sm_margin_leaves_sms_free(device, sm_margin):
    batch = make_batch([*MIXED, (1, 9000)], device, heads=(8, 4))
    whole, plan = batch.plan(), batch.plan(sm_margin=sm_margin)
    most, fewer = (planning.params_of(x.spec, x.workspace).num_sm for x in (whole, plan))
    assert planning.read_num_ctas(plan.workspace) <= fewer <= most - sm_margin
    batch.check(*batch.attend(plan))


def test_kv_dtype_is_only_a_hint(device):
    batch = make_batch(MIXED, device)
    batch.check(*batch.attend(batch.plan(kv_dtype=torch.float8_e4m3fn)))


@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}, {"share_prefixes": False}], ids=str)
def test_plan_bytes(device, options):
    batch = make_batch(MIXED, device)
    sizes = {"max_tokens": len(batch.q), "heads_q": 8, "heads_kv": 2, "head_dim": 128, "page_size": 16}
    assert (
        atomattn.plan_bytes(*batch.block_table.shape, device, **sizes, **options)
        == batch.plan(**options).workspace.nbytes
    )


def test_update_if_changed(device):
    first, moved = (make_batch(MIXED, device, pages=300) for _ in range(2))
    longer = make_batch([(q, kv + q) for q, kv in MIXED[:-2]], device, tokens=len(first.q))
    plan = first.plan()
    for batch in (first, moved, longer, longer, first):
        plan.update_if_changed(*batch.metadata)
        batch.check(*batch.attend(plan))


def test_explain(device):
    plan = make_batch(MIXED, device).plan()
    summary, _, narrow, wide, _, _, *timeline = plan.explain().splitlines()
    assert summary == plan.summary()
    assert int(narrow.split()[1]) + int(wide.split()[1]) == len(atoms_of(plan))
    assert {"n", "W"} <= set("".join(timeline))
    assert make_batch([(0, 0)], device).plan().explain().startswith("0 atoms")


SPANS, TREE = torch.zeros(4, 2, dtype=torch.int32), torch.ones(4, 4, dtype=torch.bool)


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"spans": SPANS.float()}, TypeError, "spans.*dtype"),
        ({"spans": SPANS.T}, ValueError, "spans.*shape"),
        ({"tree_mask": TREE.int()}, TypeError, "tree_mask.*dtype"),
        ({"tree_mask": TREE[0]}, ValueError, "tree_mask.*shape"),
        ({"tree_mask": TREE, "spans": SPANS}, ValueError, "spans must be None"),
        ({"tree_mask": TREE, "batch_invariant": True}, ValueError, "batch_invariant"),
        ({"chunk": 0}, ValueError, "chunk"),
        ({"sm_margin": -1}, ValueError, "sm_margin"),
        ({"kv_dtype": "fp8"}, TypeError, "kv_dtype"),
    ],
)
def test_bad_options(options, error, match):
    with pytest.raises(error, match=match):
        make_batch([(4, 9)], "cpu").plan(**options)


def test_a_plan_refuses_what_it_has_no_room_for():
    batch = make_batch([(4, 9)], "cpu")
    with pytest.raises(ValueError, match="made without"):
        batch.plan().update(*batch.metadata, spans=SPANS)
    with pytest.raises(ValueError, match="tree_mask has 4 columns"):
        batch.plan(tree_mask=TREE[:, :3]).update(*batch.metadata, tree_mask=TREE)
    with pytest.raises(ValueError, match="alibi_slopes"):
        batch.attend(batch.plan(tree_mask=TREE), alibi_slopes=torch.ones(8))
