"""A server whose requests come and go. Its steps form a cycle that lies on the device, so a graph can run them all."""

import itertools
import random

import torch
from batches import Batch

import atomattn

CYCLE, MAX_REQUESTS, MAX_TOKENS = 150, 24, 128
HEADS, HEAD_DIM, PAGE_SIZE = (16, 4, 4), 128, 16
PROMPT_PAGES, OWN_PAGES = 256, 32
COLUMNS, PAGES = PROMPT_PAGES + OWN_PAGES, PROMPT_PAGES + MAX_REQUESTS * OWN_PAGES
FIELDS = (MAX_REQUESTS + 1, MAX_REQUESTS, MAX_REQUESTS * COLUMNS, MAX_TOKENS)


def schedule(dice):
    """Yields each step's offsets, lengths, table and slots, end to end. Most requests start with one long prompt."""
    free, running = list(range(PROMPT_PAGES, PAGES)), []
    for _ in range(CYCLE):
        dice.shuffle(free)
        if len(running) < MAX_REQUESTS and dice.random() < 0.6:
            prompt = list(range(PROMPT_PAGES)) if dice.random() < 0.7 else []
            chunks = [dice.randint(1, 90) for _ in range(dice.randint(1, 3))]
            chunks += [dice.choice([1, 1, 1, 4]) for _ in range(dice.randint(0, 60))]
            running.append({"pages": prompt, "length": len(prompt) * PAGE_SIZE, "chunks": chunks})

        counts, lengths, table, slots = [], [], [], []
        for request in running:
            pages, cached = request["pages"], request["length"]
            count = request["chunks"].pop(0) if len(slots) + request["chunks"][0] <= MAX_TOKENS else 0
            request["length"] += count
            while len(pages) * PAGE_SIZE < request["length"]:
                pages.append(free.pop())
            slots += [pages[key // PAGE_SIZE] * PAGE_SIZE + key % PAGE_SIZE for key in range(cached, cached + count)]
            counts, lengths, table = [*counts, count], [*lengths, cached + count], table + _padded(pages, COLUMNS)
        offsets = itertools.accumulate(_padded(counts, MAX_REQUESTS, 0), initial=0)
        yield [*offsets, *_padded(lengths, FIELDS[1]), *_padded(table, FIELDS[2]), *_padded(slots, FIELDS[3])]

        free += [
            page for request in running if not request["chunks"] for page in request["pages"] if page >= PROMPT_PAGES
        ]
        running = [request for request in running if request["chunks"]]


def _padded(values, size, padding=-1):
    return values + [padding] * (size - len(values))


class Server:
    """Runs its cycle once and checks it. From then on, `wrong_steps` counts the steps that give other bits."""

    def __init__(self, seed, device="cuda"):
        self.metadata = torch.tensor(list(schedule(random.Random(seed))), dtype=torch.int32, device=device)
        self.tokens = torch.randn(CYCLE, MAX_TOKENS, sum(HEADS), HEAD_DIM, dtype=torch.bfloat16, device=device)
        self.caches = self.tokens.new_empty(2, PAGES, PAGE_SIZE, HEADS[1], HEAD_DIM).normal_()
        self.index, self.wrong_steps = torch.zeros(2, 1, dtype=torch.int64, device=device)
        self.plan, outs = None, []
        for step in range(CYCLE):
            batch, out = self._attend()
            outs.append(out)
            if step % 50 == 49:
                batch.check(out)
            self._advance()
        self.expected = torch.stack(outs)

    def step(self):
        _, out = self._attend()
        self.wrong_steps += (out != self.expected.index_select(0, self.index)).any()
        self._advance()

    def capture(self):
        """Returns a function that replays one step."""
        self.step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.step()
        return graph.replay

    def _attend(self):
        offsets, lengths, table, slots = self.metadata.index_select(0, self.index)[0].split(FIELDS)
        q, k, v = self.tokens.index_select(0, self.index)[0].split(HEADS, 1)
        batch = Batch(q, *self.caches, offsets, lengths, table.view(MAX_REQUESTS, COLUMNS))
        self.plan = self.plan or batch.plan()
        self.plan.update(*batch.metadata)
        atomattn.append_kv(k, v, *self.caches, slots)
        return batch, atomattn.paged_attention(*batch.tensors, self.plan)

    def _advance(self):
        self.index.add_(1).remainder_(CYCLE)
