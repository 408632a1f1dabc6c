"""DeepSpeed's call. Atoms are packed here from DeepSpeed's struct layout, apart from the library's own builder."""

import math
import random
import struct
from dataclasses import replace

import pytest
import torch
from batches import dirty_memory, make_batch

import atomattn

REQUESTS = [(1, 200), (332, 960), (1, 1), (5, 64), (128, 128), (2, 129)]
# block_idx_list, q_start_idx, q_len, kv_blocks, total_extent, global_q_idx, and a field that is never initialised.
ATOM = struct.Struct("<Q6i")
UNINITIALISED = -0x21524111


def cut_into_atoms(batch, tokens_per_atom=128):
    """The fields of the atoms that DeepSpeed's builder makes for this batch."""
    atoms, page_size = [], batch.k_cache.shape[1]
    for request, kv_len in enumerate(batch.kv_lens.tolist()):
        rows, pages = batch.rows(request), batch.block_table[request].data_ptr()
        for start in range(rows.start, rows.stop, tokens_per_atom):
            q_len, position = min(tokens_per_atom, rows.stop - start), kv_len - (rows.stop - start)
            extent = position + q_len
            atoms.append((pages, start, q_len, math.ceil(extent / page_size), extent, position, UNINITIALISED))
    return atoms


def pack(atoms, device):
    words = [struct.unpack("<8i", ATOM.pack(*atom)) for atom in atoms]
    return torch.tensor(words, dtype=torch.int32, device=device).view(-1, 8)


def attend(batch, atoms, *, scale=None, causal=True):
    """Calls with DeepSpeed's layouts: q is a 2-D slice of fused QKV, and K and V alternate inside each page."""
    tokens, heads, head_dim = batch.q.shape
    qkv = batch.q.new_full((tokens, (heads + 2 * batch.k_cache.shape[2]) * head_dim), math.nan)
    q = qkv[:, : heads * head_dim].copy_(batch.q.flatten(1))
    k, v = torch.stack([batch.k_cache, batch.v_cache], 2).unbind(2)
    out = q.new_full(q.shape, math.nan)
    with dirty_memory():
        atomattn.flash_attn_by_atoms(out, q, k, v, atoms, head_dim**-0.5 if scale is None else scale, causal)
    return out.view_as(batch.q)


def without_request(batch, request):
    kv_lens = batch.kv_lens.clone()
    kv_lens[request] = 0
    return replace(batch, kv_lens=kv_lens)


@pytest.mark.parametrize(("head_dim", "page_size"), [(64, 128), (80, 64), (128, 64), (160, 32), (256, 64), (128, 3)])
def test_head_and_page_sizes(device, dtype, head_dim, page_size):
    batch = make_batch(REQUESTS, device, dtype=dtype, heads=(4, 2), head_dim=head_dim, page_size=page_size)
    batch.check(attend(batch, pack(cut_into_atoms(batch), device)))


@pytest.mark.parametrize("heads", [(5, 5), (7, 1), (32, 2)], ids=str)
def test_gqa_ratios(device, heads):
    batch = make_batch(REQUESTS, device, heads=heads, head_dim=64, page_size=64)
    batch.check(attend(batch, pack(cut_into_atoms(batch), device)))


@pytest.mark.parametrize("tokens_per_atom", [7, 64, 1000])
def test_atoms_of_any_size_in_any_order(device, tokens_per_atom):
    batch = make_batch(REQUESTS, device, page_size=64)
    atoms = cut_into_atoms(batch, tokens_per_atom)
    random.Random(0).shuffle(atoms)
    batch.check(attend(batch, pack(atoms, device), scale=0.05), scale=0.05)


def test_non_causal_rows_see_their_atoms_whole_extent(device):
    batch = make_batch([(150, 200), (3, 70)], device, page_size=64)
    out = attend(batch, pack(cut_into_atoms(batch), device), causal=False)
    replace(
        batch,
        cu_seqlens_q=torch.tensor([0, 128, 150, 153]),
        kv_lens=torch.tensor([178, 200, 70]),
        block_table=batch.block_table[[0, 0, 1]],
        causal=False,
    ).check(out)


def test_sequences_of_more_than_256_pages(device):
    batch = make_batch([(1, 30000), (20, 17000)], device, heads=(4, 1), page_size=64)
    atoms = pack(cut_into_atoms(batch), device)
    out = attend(batch, atoms)
    batch.check(out)
    assert torch.equal(attend(batch, atoms), out)


def test_padding_atoms_are_not_dereferenced(device):
    batch = make_batch(REQUESTS, device, page_size=64)
    padding = (0, 3, 0, 5, 300, 300, UNINITIALISED)
    batch.check(attend(batch, pack([padding, *cut_into_atoms(batch), padding], device)))


def test_rows_in_no_atom_become_zero(device):
    batch = make_batch(REQUESTS, device, page_size=64, tokens=500)
    atoms = [atom for atom in cut_into_atoms(batch) if atom[0] != batch.block_table[3].data_ptr()]
    without_request(batch, 3).check(attend(batch, pack(atoms, device)))


def test_no_atoms(device):
    batch = make_batch([(5, 5)], device)
    assert not attend(batch, pack([], device)).any()


@pytest.mark.parametrize("victim", [0, 1], ids=["decode", "prefill"])
@pytest.mark.parametrize("page_id", [-1, 2**31 - 1])
def test_bad_page_id_harms_only_its_sequence(device, victim, page_id):
    batch = make_batch(REQUESTS, device, page_size=64)
    batch.block_table[victim, 1] = page_id
    out = attend(batch, pack(cut_into_atoms(batch), device))
    out[batch.rows(victim)] = 0
    without_request(batch, victim).check(out)


def test_atom_past_the_end_of_q_writes_nothing_outside_out(device):
    batch = make_batch([(3, 90), (60, 100)], device, page_size=64)
    atoms, guarded = pack(cut_into_atoms(batch), device), torch.full_like(batch.q, 7)
    atomattn.flash_attn_by_atoms(guarded[:20], batch.q[:20], batch.k_cache, batch.v_cache, atoms, 128**-0.5, True)
    assert (guarded[20:] == 7).all()
    guarded[3:] = 0
    without_request(batch, 1).check(guarded)


@pytest.mark.parametrize("tokens_per_atom", [50, 128])
def test_builder_makes_deepspeeds_atoms(device, tokens_per_atom):
    requests = [*REQUESTS[:2], (0, 10), *REQUESTS[2:]]
    batch = make_batch(requests, device, page_size=64)
    batch = replace(batch, block_table=batch.block_table.repeat(1, 2)[:, :15])
    q_lens, kv_lens = zip(*requests, strict=True)
    atoms = atomattn.build_atoms(q_lens, kv_lens, batch.block_table, page_size=64, tokens_per_atom=tokens_per_atom)
    torch.testing.assert_close(atoms[:, :7], pack(cut_into_atoms(batch, tokens_per_atom), device)[:, :7])


def test_built_atoms_with_three_dimensional_q(device):
    batch = make_batch(REQUESTS, device)
    atoms = atomattn.build_atoms(*zip(*REQUESTS, strict=True), batch.block_table, page_size=16)
    out = torch.full_like(batch.q, math.nan)
    assert atomattn.flash_attn_by_atoms(out, *batch.tensors, atoms, 128**-0.5, True) is None
    batch.check(out)


def test_a_kept_plan_follows_atoms_that_change(device):
    batch = make_batch(REQUESTS, device)
    fields = cut_into_atoms(batch)
    atoms = pack(fields, device)
    first = attend(batch, atoms)
    assert torch.equal(attend(batch, atoms), first)

    pages, start, q_len, *_ = fields[0]
    atoms[0] = pack([(pages, start, q_len, 0, 0, 0, UNINITIALISED)], device)[0]
    without_request(batch, 0).check(attend(batch, atoms))
