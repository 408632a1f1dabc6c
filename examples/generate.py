"""Serves several prompts with a pretrained model, by continuous batching on a paged KV cache.

    python examples/generate.py "Why is the sky blue?" "Name three rivers."

Each step packs the decodes and prefill chunks of all running requests into one row of tokens. The step is planned
once, and every layer then calls `append_kv` and `paged_attention`. The system prompt is computed once, and its pages
start every request's row of the block table, where the planner finds them. The model must be Llama-like, with full
causal attention in every layer.
"""

import argparse
import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import atomattn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_PROMPT = (
    "You are a patient teacher who answers questions from pupils of all ages. Keep each answer short and correct, "
    "use plain words, and say so when you do not know."
)
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "What is the capital of France?",
    "A train leaves at nine in the morning and travels for three hours. It then waits for an hour at a station, "
    "and travels for two more hours. Explain, step by step, when it arrives.",
    "Write one line of verse about the sea.",
]


@dataclass(eq=False)
class Request:
    tokens: list[int]
    max_length: int
    pages: list[int] = field(default_factory=list)
    num_cached: int = 0


@dataclass
class Step:
    """What the attention layers need. transformers hands it down from the model's call."""

    plan: atomattn.Plan
    slots: Tensor
    caches: Tensor  # [layers, K or V, pages, page size, KV heads, head size]


def paged_layer(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, step: Step, **options: Any
) -> tuple[Tensor, None]:
    for name in ("sliding_window", "softcap", "s_aux"):
        if options.get(name) is not None:
            raise ValueError(f"this example serves plain causal attention, but the model sets {name}")
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    k_cache, v_cache = step.caches[module.layer_idx]
    atomattn.append_kv(k, v, k_cache, v_cache, step.slots)
    return atomattn.paged_attention(q, k_cache, v_cache, step.plan, scale=scaling)[None], None


AttentionInterface.register("atomattn_paged", paged_layer)


class Engine:
    """A model, its paged cache and one plan, which every step updates."""

    def __init__(self, model: PreTrainedModel, max_requests: int, max_length: int, max_tokens: int, page_size: int):
        self.model, self.page_size = model, page_size
        self.columns = math.ceil(max_length / page_size)
        self.free_pages = list(range(max_requests * self.columns))
        config = model.config
        heads_q, heads_kv = config.num_attention_heads, config.num_key_value_heads
        head_dim = getattr(config, "head_dim", config.hidden_size // heads_q)
        shape = (config.num_hidden_layers, 2, len(self.free_pages), page_size, heads_kv, head_dim)
        self.caches = torch.empty(shape, dtype=model.dtype, device=model.device)
        # A batch of empty requests gives the plan its capacity.
        self.plan = atomattn.plan(
            self.ints([0] * (max_requests + 1)),
            self.ints([0] * max_requests),
            self.ints([[0] * self.columns] * max_requests),
            max_tokens=max_tokens,
            heads_q=heads_q,
            heads_kv=heads_kv,
            head_dim=head_dim,
            page_size=page_size,
        )

    def ints(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.model.device)

    def step(self, chunks: list[tuple[Request, int]]) -> list[int]:
        """Runs the given number of tokens of each request, and returns the greedy token that follows each chunk."""
        tokens, positions, slots = [], [], []
        for request, count in chunks:
            for position in range(request.num_cached, request.num_cached + count):
                if position % self.page_size == 0:
                    request.pages.append(self.free_pages.pop())
                tokens.append(request.tokens[position])
                positions.append(position)
                slots.append(request.pages[-1] * self.page_size + position % self.page_size)
            request.num_cached += count

        cu_seqlens_q = self.ints([0, *itertools.accumulate(count for _, count in chunks)])
        kv_lens = self.ints([request.num_cached for request, _ in chunks])
        block_table = self.ints([request.pages + [-1] * (self.columns - len(request.pages)) for request, _ in chunks])
        self.plan.update(cu_seqlens_q, kv_lens, block_table)
        output = self.model(
            input_ids=self.ints([tokens]),
            position_ids=self.ints([positions]),
            logits_to_keep=cu_seqlens_q[1:] - 1,
            use_cache=False,
            step=Step(self.plan, self.ints(slots), self.caches),
        )
        next_tokens: list[int] = output.logits[0].argmax(-1).tolist()
        return next_tokens


def schedule(running: list[Request], budget: int) -> list[tuple[Request, int]]:
    """Shares out a step's tokens. Older requests go first, so decodes never wait for a prefill."""
    chunks = []
    for request in running:
        if count := min(budget, len(request.tokens) - request.num_cached):
            chunks.append((request, count))
            budget -= count
    return chunks


def cache_common_start(engine: Engine, prompts: list[list[int]], max_tokens: int) -> Request:
    """Runs the whole pages that all prompts start with. Each prompt keeps a token of its own, to predict from."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    tokens = [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
    length = len(tokens) // engine.page_size * engine.page_size
    common = Request(tokens[:length], length)
    while chunks := schedule([common], max_tokens):
        engine.step(chunks)
    return common


@torch.inference_mode()
def generate(
    model: PreTrainedModel,
    prompts: list[list[int]],
    *,
    max_new_tokens: int,
    max_requests: int = 4,
    max_tokens: int = 32,
    page_size: int = 16,
) -> list[list[int]]:
    """The greedy continuation of each prompt, running `max_requests` at once and `max_tokens` tokens a step."""
    model.set_attn_implementation("atomattn_paged")
    stop_tokens = model.generation_config.eos_token_id
    stop_tokens = stop_tokens if isinstance(stop_tokens, list) else [stop_tokens]
    engine = Engine(model, max_requests, max(map(len, prompts)) + max_new_tokens, max_tokens, page_size)
    common = cache_common_start(engine, prompts, max_tokens)
    requests = [
        Request(list(prompt), len(prompt) + max_new_tokens, list(common.pages), common.num_cached) for prompt in prompts
    ]

    waiting = deque(requests)
    running: list[Request] = []
    while waiting or running:
        while waiting and len(running) < max_requests:
            running.append(waiting.popleft())
        chunks = schedule(running, max_tokens)
        for (request, _), token in zip(chunks, engine.step(chunks), strict=True):
            if request.num_cached < len(request.tokens):
                continue  # Its prompt has more chunks to come.
            request.tokens.append(token)
            if token in stop_tokens or len(request.tokens) >= request.max_length:
                running.remove(request)
                engine.free_pages += request.pages[len(common.pages) :]
    return [request.tokens[len(prompt) :] for request, prompt in zip(requests, prompts, strict=True)]


def encode(tokenizer: Any, prompt: str) -> list[int]:
    chat = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": prompt}]
    tokens: list[int] = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=MODEL, help="name or local folder of a chat model (default: %(default)s)")
    parser.add_argument("--max-new-tokens", type=int, default=40)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    dtype = torch.bfloat16 if args.device.type == "cuda" else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)
    prompts = [encode(tokenizer, prompt) for prompt in args.prompts]
    for prompt, answer in zip(args.prompts, generate(model, prompts, max_new_tokens=args.max_new_tokens), strict=True):
        print(f"> {prompt}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main()
