"""Random calls of every attention entry point. A seed names one case, with the same shapes and options on any device.

Small cases are made and judged on the CPU, where many processes need not take turns, and only run on the device.
"""

import math
import random
from dataclasses import replace

import torch
import variants
from batches import dirty_memory, make_batch, random_spans, random_trees, share_pages
from problems import KERNEL_SIZES, Results, make_problem
from schedules import SCHEDULES, backward_schedule
from views import VIEWS

import atomattn
from atomattn import fp8

# Multiply-adds in one product of a case that the CPU still judges quickly.
SMALL_WORK = 2e7
# Over fewer rows, the yardstick would often be exact by luck.
FEWEST_ROWS = 16
LAYOUTS = VIEWS | {"middle-swapped": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2)}


class Case:
    """What all entry points draw. `check` raises if a result is wrong, and `drawn` then tells what was called."""

    def __init__(self, seed, dice):
        self.seed, self.dice, self.drawn = seed, dice, {}
        self.is_long = self.chance(0.1)
        self.dtype = dice.choice([torch.bfloat16, torch.float16])
        size = 8 * dice.randint(1, 32)
        self.sizes = dice.choice([*KERNEL_SIZES, (64, 64), (128, 128), (size, size), (size, 8 * dice.randint(1, 32))])
        self.needs_triton = self.chance(0.03)
        if self.needs_triton:
            odd = dice.choice([(20, 20), (100, 36), (320, 320), (512, 512)])
            self.dtype, self.sizes = dice.choice([(torch.float32, self.sizes), (self.dtype, odd)])
        heads_kv = dice.choice([1, 1, 2, 3])
        self.heads = heads_kv * dice.choice([1, 1, 2, 3, 4, 7, 16 // heads_kv]), heads_kv

    def __str__(self):
        backend, dtype = "triton" if self.needs_triton else "cute", str(self.dtype).removeprefix("torch.")
        return f"{self.seed}-{type(self).__name__.lower()}-{backend}-{dtype}-d{self.sizes[0]}_{self.sizes[1]}"

    def check(self, device, backend=None):
        torch.manual_seed(self.seed)
        self.device, self.backend = torch.device(device), backend
        self.drawn["heads"] = self.heads
        self.run()

    def chance(self, probability):
        return self.dice.random() < probability

    def some(self, probability, **options):
        return {name: value for name, value in options.items() if self.chance(probability)}

    def pick(self, name, choices):
        self.drawn[name] = self.dice.choice(choices)
        return self.drawn[name]

    def length(self, most):
        """From 1 to `most`, and often beside the edge of a tile."""
        if self.chance(0.3):
            tile = self.dice.choice([16, 64, 128, 192])
            return min(most, tile * self.dice.randint(1, max(1, most // tile)) + self.dice.randint(-1, 1))
        return self.dice.choice([round(most ** self.dice.random()), self.dice.randint(1, most)])

    def lengths(self):
        """One sequence's numbers of queries and keys."""
        rows, keys = (600, 3000) if self.is_long else self.dice.choice([(4, 700), (20, 280), (70, 70), (200, 40)])
        rows = self.length(rows if self.is_long else max(4, 2 * rows // max(2, self.heads[0])))
        return rows, rows if self.chance(0.2) else self.length(keys)

    def sequences(self, missing):
        """Several sequences. Some have no queries, and some a length from `missing`, but one has neither."""
        found = [self.lengths() for _ in range(self.dice.randint(1, 4))]
        while sum(min(rows * self.heads[0], keys * self.heads[1]) for rows, keys in found) < FEWEST_ROWS:
            found.append(self.lengths())
        found += [(self.dice.choice([0, 0, 2]), self.dice.choice([*missing, 9])) for _ in range(self.length(3) - 1)]
        self.dice.shuffle(found)
        return found

    def choose_home(self, lengths):
        """Where the inputs are made and the results judged."""
        work = sum((rows * self.heads[0] + 16 * self.heads[1]) * keys for rows, keys in lengths) * max(self.sizes)
        self.home = self.device if work > SMALL_WORK else torch.device("cpu")

    def band(self, keys):
        reach = max(keys, 1)
        window = self.dice.choice([-1, 0, *(self.length(reach) for _ in range(4))])
        window = window, self.dice.choice([-1, 0, 0, self.length(reach), 2**31 - 1])
        return {"causal": self.chance(0.55)} | self.some(0.3, window=window) | self.some(0.15, chunk=self.length(reach))

    def scoring(self, q, distance):
        """Half of the cases have no variant, since the kernels have a build of their own for those."""
        options = self.some(0.3, scale=self.dice.choice([0.0, -1.0, 0.3, 2.0]) * self.sizes[0] ** -0.5)
        slopes = variants.slopes(q, min(0.5, 16 / max(distance, 1)))
        softcap, sinks = self.dice.choice([1.5, 30.0]), variants.sinks(q).flip(0) - self.dice.uniform(0, 8)
        self.variant_chance = self.dice.choice([0, 0, 0.25, 0.6])
        return options | self.some(self.variant_chance, softcap=softcap, alibi_slopes=slopes, sinks=sinks)

    def place(self, name, value):
        """A tensor goes to the device. Those that may be any view become one, and integers get either width."""
        if not isinstance(value, torch.Tensor):
            self.drawn[name] = value
            return value
        value = value.to(self.device, non_blocking=True)
        if value.dim() >= 3:
            value = LAYOUTS[self.dice.choice([*LAYOUTS, *["contiguous", "middle-swapped", "sliced"] * 8])](value)
        elif value.dtype == torch.int32 and self.chance(0.25):
            value = value.long()
        self.drawn[name] = f"{value.dtype}{list(value.shape)}/{list(value.stride())}+{value.storage_offset()}"
        return value

    def place_all(self, values):
        return {name: self.place(name, value) for name, value in values.items()}


class Training(Case):
    def make(self, lengths, **arguments):
        shape = {"dtype": self.dtype, "heads": self.heads, "sizes": self.sizes}
        return make_problem(lengths, self.home, with_grad_lse=self.chance(0.3), **shape, **arguments)

    def differentiate(self, problem):
        if self.chance(self.variant_chance) and sees_several_keys(problem):
            problem.options |= {"dropout_p": self.dice.choice([0.1, 0.3]), "dropout_seed": variants.seed(self.home)}
        tensors = self.place_all({name: getattr(problem, name) for name in ("q", "k", "v", "grad_out", "grad_lse")})
        options = self.place_all(problem.options | {"deterministic": self.chance(0.3), "backend": self.backend})
        if "mask" in options and self.pick("pack_mask", [False, False, True]):
            options["mask"] = atomattn.pack_mask(options["mask"])
        placed = replace(problem, offsets=self.place_all(problem.offsets), options=options, **tensors)

        route = self.pick("backward", ["autograd", "autograd", "alone", "recomputing"])
        with backward_schedule(self.pick("schedule", list(SCHEDULES))):
            if route == "autograd":
                results = placed.run()
            else:
                with dirty_memory(), torch.no_grad():
                    forward = placed.attend(*placed.inputs)
                    results = *forward, *placed.backward(*(forward if route == "alone" else (None, None)))
        problem.check(Results(*(x.to(self.home) for x in results)))


class Dense(Training):
    def run(self):
        rows, keys = self.lengths()
        batch = max(self.dice.randint(1, 3), math.ceil(FEWEST_ROWS / min(rows * self.heads[0], keys * self.heads[1])))
        rows, keys = self.dice.choice([(0, keys), (rows, 0)]) if self.chance(0.01) else (rows, keys)
        self.choose_home([(rows, keys)] * batch)
        offset = self.some(0.25, causal_offset=self.dice.choice([0, self.dice.randint(-rows - 1, keys + 1)]))
        problem = self.make((rows, keys), batch=batch, **self.band(keys), **offset)
        problem.options |= self.scoring(problem.q, rows + keys)
        if self.chance(0.4):
            problem.options["mask"] = self.mask(variants.score_shape(problem))
        self.differentiate(problem)

    def mask(self, shape):
        shape = [1 if self.chance(share) else size for size, share in zip(shape, (0.4, 0.6, 0.15, 0.03), strict=True)]
        mask, pattern = variants.blocks(shape, self.home), self.pick("pattern", ["blocks", "rows", "padding", "sparse"])
        if pattern == "rows":
            mask &= torch.rand(*shape[:3], 1, device=self.home) < 0.6
        elif pattern == "padding":
            ends = (shape[3] * (1.4 * torch.rand(2, *shape[:2], 1, 1, device=self.home) - 0.2)).sort(0).values
            keys = torch.arange(shape[3], device=self.home).expand(shape)
            mask = (ends[0] <= keys) & (keys <= ends[1])
        elif pattern == "sparse":
            mask = torch.rand(shape, device=self.home) < 3 / max(shape[3], 1)
        dtype = self.dice.choice([None, None, self.dtype, torch.float32])
        return mask if dtype is None else variants.as_bias(mask, dtype, spread=self.pick("spread", [0, 2]))


class Packed(Training):
    def run(self):
        lengths = self.drawn["lengths"] = self.sequences([0])
        self.choose_home(lengths)
        padding, longest = self.pick("padding", [(0, 0), (0, 0), (0, 5), (3, 2)]), max(map(max, lengths))
        problem = self.make(lengths, padding=padding, **self.band(longest))
        problem.options |= self.scoring(problem.q, longest)
        if self.chance(0.1):
            problem.options["spans"] = variants.image_spans(problem)
        elif self.chance(0.1):
            spans = random_spans(lengths, self.home, self.seed).int()
            problem.options["spans"] = torch.nn.functional.pad(spans, (0, 0, *padding))
        self.differentiate(problem)


class Serving(Case):
    def make(self, requests, page_size, **arguments):
        self.drawn["requests"] = requests
        tokens = sum(rows for rows, _ in requests) + self.dice.choice([0, 0, 3])
        columns = max(1, math.ceil(max(keys for _, keys in requests) / page_size)) + self.dice.choice([0, 0, 5])
        shape = {"heads": self.heads, "head_dim": self.sizes[0], "head_dim_v": self.sizes[1], "page_size": page_size}
        return make_batch(requests, self.home, dtype=self.dtype, tokens=tokens, columns=columns, **shape, **arguments)

    def page_size(self):
        return self.dice.choice([1, 16, 16, 16, 64, 256, self.dice.randint(2, 70), 8 * self.dice.randint(1, 20)])

    def new_out(self, batch):
        return self.place("out", batch.q.new_full((*batch.q.shape[:2], self.sizes[1]), math.nan))


class Atoms(Serving):
    def run(self):
        requests, page_size, causal = self.sequences([0, -1]), self.page_size(), self.pick("causal", [True, False])
        self.choose_home(requests)
        batch = self.make(requests, page_size, causal=causal)
        # Without causal, each atom of a request would see other keys.
        size = self.pick("tokens_per_atom", [1, 7, 64, 128] if causal and not self.is_long else [1000])
        table = batch.block_table.to(self.device, non_blocking=True)
        atoms = atomattn.build_atoms(*zip(*requests, strict=True), table, page_size=page_size, tokens_per_atom=size)
        atoms, scale = atoms[self.dice.sample(range(len(atoms)), len(atoms))], self.pick("scale", [0.03, 0.1])
        tensors, out = self.place_all(dict(zip("qkv", batch.tensors, strict=True))), self.new_out(batch)
        with dirty_memory():
            atomattn.flash_attn_by_atoms(out, *tensors.values(), atoms, scale, causal)
        batch.check(out.to(self.home), scale=scale)


class Paged(Serving):
    def run(self):
        batch = self.batch()
        scoring = self.scoring(batch.q, len(batch.q) + batch.block_table.shape[1] * batch.k_cache.shape[1])
        if "tree_mask" in batch.extras:
            scoring.pop("alibi_slopes", None)
        if self.chance(0.25):
            kind, by_head = self.dice.choice(fp8.DTYPES), 0.5 + torch.rand(self.heads[1], device=self.home)
            batch = replace(batch, k_cache=batch.k_cache.to(kind), v_cache=batch.v_cache.to(kind))
            forms = [0.7, by_head, by_head[0]]
            scoring |= self.some(0.7, k_scale=self.dice.choice(forms), v_scale=self.dice.choice(forms))

        fields = {name: value for name, value in vars(batch).items() if name != "extras"}
        placed = replace(batch, extras=self.place_all(batch.extras), **self.place_all(fields))
        plan, options = self.plan(placed), self.place_all(scoring | {"return_lse": self.chance(0.7)})
        with dirty_memory():
            out = self.new_out(batch) if self.chance(0.3) else None
            for _ in range(self.pick("layers", [1, 2])):
                results = atomattn.paged_attention(*placed.tensors, plan, out=out, **options)
        batch.check(*(x.to(self.home) for x in (results if options["return_lse"] else [results])), **scoring)

    def batch(self):
        page_size, paths, self.shares = self.page_size(), None, self.is_long and self.chance(0.7)
        if self.shares:
            paths, requests = self.prefixes(page_size)
        else:
            requests = self.sequences([0, -1]) + [(1, self.length(200)) for _ in range(self.dice.choice([0, 0, 4]))]
        self.choose_home(requests)
        options = self.band(max(keys for _, keys in requests))
        if self.chance(0.15):
            options["spans"] = random_spans(requests, self.home, self.seed).int()
        elif self.chance(0.2):
            requests = [(rows, max(rows, keys) if keys > 0 else keys) for rows, keys in requests]
            nodes = self.dice.choice([rows for rows, _ in requests if rows]) + self.dice.choice([0, 3])
            options["tree_mask"] = random_trees(requests, nodes, self.home, self.seed)
        if paths is None:
            batch = self.make(requests, page_size, **options)
        else:
            # A page that one request's window has left behind may still be seen by another.
            batch = self.make(requests, page_size)
            batch = replace(batch, causal=options.pop("causal"), window=options.pop("window", None), extras=options)
            share_pages(batch.block_table, paths)
        if "spans" in options:
            spare = len(batch.q) - len(options["spans"])
            batch.extras["spans"] = torch.nn.functional.pad(options["spans"], (0, 0, 0, spare))
        return batch

    def prefixes(self, page_size):
        """Requests in a random tree of shared pages."""
        pages, paths, requests = {}, [], []
        for _ in range(self.dice.randint(10, 32)):
            turns = 0, self.dice.randrange(2), self.dice.randrange(2)
            names = [turns[:level] for level in range(1, self.dice.choice([1, 2, 3, 4, 4]))]
            path = [(name, pages.setdefault(name, self.dice.randint(256, 4000) // page_size)) for name in names]
            rows, own = self.dice.choice([1, 1, 1, 1, self.length(8), self.length(40)]), self.length(300) - 1
            paths.append(path)
            requests.append((rows, page_size * sum(count for _, count in path) + own + rows))
        return paths, requests

    def plan(self, batch):
        # With few SMs left, small batches too give each CTA several atoms, and gain from shared prefixes.
        sms = torch.cuda.get_device_properties(self.device).multi_processor_count if batch.q.is_cuda else 16
        options = self.some(0.8 if self.shares else 0.3, sm_margin=sms - self.dice.choice([sms - 1, 16, 8, 3, 1]))
        options |= self.some(0.3, kv_dtype=batch.k_cache.dtype, max_tokens=len(batch.q) + self.length(500))
        options |= self.some(0.12, share_prefixes=False, batch_invariant="tree_mask" not in batch.extras)
        options = self.place_all(options | {"backend": self.backend})
        route = self.pick("planned_by", ["plan", "plan", "update", "update_if_changed"])
        if route == "plan":
            return batch.plan(**options)

        # First for a wider batch with other lengths, which must leave no trace.
        pad = torch.nn.functional.pad
        offsets, lengths = pad(batch.cu_seqlens_q, (2, 0)), pad(batch.kv_lens.flip(0), (2, 0))
        table = pad(batch.block_table, (0, 3, 2, 0))
        plan = replace(batch, cu_seqlens_q=offsets, kv_lens=lengths, block_table=table).plan(**options)
        per_batch = {name: value for name, value in batch.extras.items() if name != "chunk"}
        if route == "update" or per_batch:
            plan.update(*batch.metadata, **per_batch)
        else:
            for _ in range(2):
                plan.update_if_changed(*batch.metadata)
        return plan


def sees_several_keys(problem):
    """Over one key plain PyTorch's dq is exactly 0, so it is no yardstick for the rounding that dropout adds there."""
    mask = problem.options.get("mask")
    mask = mask.isfinite() if mask is not None and mask.is_floating_point() else mask
    thin = (x[..., :1].float() for x in problem.inputs)
    _, log_keys = problem.reference(*thin, scale=0.0, alibi_slopes=None, sinks=None, mask=mask)
    return (log_keys > 0).sum() > FEWEST_ROWS + (log_keys == 0).sum()


def draw(seed):
    dice = random.Random(seed)
    return dice.choices([Dense, Packed, Paged, Atoms], [6, 4, 9, 1])[0](seed, dice)
