"""What interfaces.py times. Each workload makes two sides: ours, and the original with the same arguments."""

import contextlib
import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from command import Contender
from torch import Tensor
from torch.nn import functional

from atomattn import build_atoms
from atomattn.compat import flash_attn, flash_attn_3
from atomattn.compat.deepspeed import BlockedFlashAttn
from atomattn.compat.sdpa import scaled_dot_product_attention
from atomattn.integrations.torch import register

DEVICE = "cuda"
HEADS, HEADS_KV, SIZE, PAGE = 32, 8, 128, 16
LAYERS, CACHES = 32, 4
FA3 = Contender("FlashAttention 3", "flash_attn_interface")
TORCH = Contender("torch", "torch")
TRANSFORMERS = Contender("transformers", "transformers")


class Side(NamedTuple):
    call: Callable[[], object]
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


@dataclass(frozen=True)
class Workload:
    name: str
    original: Contender
    make: Callable[[], list[Side]]
    calls: int = 1  # that a side makes each time
    in_graphs: bool = False


def random(*shape: int, grad: bool = False) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE, requires_grad=grad)


def integers(values: Any) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)


def flash_sides(name: str, use: Callable[[Callable[..., Tensor]], object], ours: Any = flash_attn_3) -> list[Side]:
    import flash_attn_interface

    return [Side(partial(use, getattr(module, name))) for module in (ours, flash_attn_interface)]


def cache_step(batch: int, queries: int, keys: int, *, appends: bool = False) -> list[Side]:
    """A step of a model. The lengths lie between half of `keys` and all, and differ from those of the step before."""
    columns = keys // PAGE
    caches = [tuple(random(2, batch * columns, PAGE, HEADS_KV, SIZE)) for _ in range(CACHES)]
    table = torch.randperm(batch * columns, dtype=torch.int32, device=DEVICE).view(batch, columns)
    lengths = torch.randint(keys // 2, keys - queries, (batch,), dtype=torch.int32, device=DEVICE)
    q, new = random(batch, queries, HEADS, SIZE), tuple(random(2, batch, queries, HEADS_KV, SIZE)) if appends else ()

    def step(attend: Callable[..., Tensor]) -> None:
        lengths.bitwise_xor_(1)
        for layer in range(LAYERS):
            attend(q, *caches[layer % CACHES], *new, cache_seqlens=lengths, page_table=table, causal=True)

    return flash_sides("flash_attn_with_kvcache", step)


def by_atoms(batch: int, queries: int, keys: int) -> list[Side]:
    """DeepSpeed's kernel comes only with its engine, so FlashAttention 3's cache call stands in for it."""
    page, q = 64, random(batch, queries, HEADS, SIZE)
    k, v = random(2, batch * keys // page, page, HEADS_KV, SIZE)
    table, lengths = integers(range(len(k))).view(batch, -1), integers([keys] * batch)
    atoms, rows = build_atoms([queries] * batch, [keys] * batch, table, page_size=page), q.view(batch * queries, -1)
    ours = partial(BlockedFlashAttn(SIZE, q.dtype), torch.empty_like(rows), rows, k, v, atoms, SIZE**-0.5)
    options = {"cache_seqlens": lengths, "page_table": table, "causal": True}
    return [Side(ours), flash_sides("flash_attn_with_kvcache", lambda attend: attend(q, k, v, **options))[1]]


def flash_dense(batch: int, length: int, ours: Any = flash_attn_3) -> list[Side]:
    inputs = [random(batch, length, heads, SIZE) for heads in (HEADS, HEADS_KV, HEADS_KV)]
    return flash_sides("flash_attn_func", lambda attend: attend(*inputs, causal=True), ours)


def packed_arguments(lengths: list[int], heads_kv: int, grad: bool) -> tuple[Any, ...]:
    inputs = [random(sum(lengths), heads, SIZE, grad=grad) for heads in (HEADS, heads_kv, heads_kv)]
    offsets = integers(itertools.accumulate(lengths, initial=0))
    return *inputs, offsets, offsets, max(lengths), max(lengths)


def flash_packed(lengths: list[int]) -> list[Side]:
    arguments = packed_arguments(lengths, HEADS_KV, grad=False)
    return flash_sides("flash_attn_varlen_func", lambda attend: attend(*arguments, causal=True))


def with_gradients(call: Callable[[], Tensor], inputs: Any) -> Callable[[], object]:
    if not inputs[0].requires_grad:
        return call
    grad_out = torch.randn_like(inputs[0])
    return lambda: torch.autograd.grad(call(), inputs, grad_out)


def sdpa(
    batch: int, queries: int, keys: int, *, grad: bool = False, padded: bool = False, routed: bool = False
) -> list[Side]:
    inputs = [random(batch, 16, length, SIZE, grad=grad) for length in (queries, keys, keys)]
    mask = torch.arange(keys, device=DEVICE) < torch.randint(keys // 2, keys, (batch, 1, 1, 1), device=DEVICE)
    options = {"attn_mask": mask} if padded else {"is_causal": queries > 1}
    ours, theirs = (
        with_gradients(partial(attend, *inputs, **options), inputs)
        for attend in (scaled_dot_product_attention, functional.scaled_dot_product_attention)
    )
    return [Side(theirs, register) if routed else Side(ours), Side(theirs)]


def varlen(lengths: list[int]) -> list[Side]:
    from torch.nn.attention.varlen import varlen_attn

    arguments = packed_arguments(lengths, HEADS, grad=True)
    call = with_gradients(partial(varlen_attn, *arguments, window_size=(-1, 0)), arguments[:3])
    return [Side(call, register), Side(call)]


def llama(use: Callable[..., object], batch: int, length: int, *, padded: bool = False) -> list[Side]:
    """Four layers of a Llama of width 2048, with random weights."""
    import transformers

    from atomattn.integrations.transformers import register

    register()
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(vocab_size=4096, num_hidden_layers=4, pad_token_id=0, eos_token_id=None, **sizes)
    with torch.device(DEVICE):
        theirs = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.bfloat16)
        tokens = torch.randint(1, 4096, (batch, length))
        mask = (torch.arange(length) >= torch.arange(batch)[:, None] * (length // 2 // batch) * padded).long()
    ours = copy.deepcopy(theirs)
    ours.set_attn_implementation("atomattn")
    return [Side(partial(use, model, tokens, mask)) for model in (ours, theirs)]


def train(model: Any, tokens: Tensor, mask: Tensor) -> None:
    model.train().zero_grad()
    model(tokens, attention_mask=mask, labels=tokens, use_cache=False).loss.backward()


def generate(model: Any, tokens: Tensor, mask: Tensor) -> None:
    model.eval().generate(tokens, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False)


NEW_TOKENS = 16
SHORT, LONG = [100, 17, 250, 64], [3000, 500, 6000, 1200, 90, 4000]
_cache = partial(Workload, original=FA3, calls=LAYERS, in_graphs=True)
WORKLOADS = [
    _cache("kvcache/one-request", make=partial(cache_step, 1, 1, 1024)),
    _cache("kvcache/8", make=partial(cache_step, 8, 1, 2048)),
    _cache("kvcache/64", make=partial(cache_step, 64, 1, 4096)),
    _cache("kvcache/prefill", make=partial(cache_step, 2, 1024, 4096)),
    _cache("kvcache/append-one-request", make=partial(cache_step, 1, 1, 1024, appends=True)),
    _cache("kvcache/append-64", make=partial(cache_step, 64, 1, 4096, appends=True)),
    Workload("flash/small", FA3, partial(flash_dense, 1, 128)),
    Workload("flash/large", FA3, partial(flash_dense, 2, 4096)),
    Workload("flash/2-small", FA3, partial(flash_dense, 1, 128, flash_attn)),
    Workload("flash/2-large", FA3, partial(flash_dense, 2, 4096, flash_attn)),
    Workload("flash/packed-small", FA3, partial(flash_packed, SHORT)),
    Workload("flash/packed-large", FA3, partial(flash_packed, LONG)),
    Workload("deepspeed/small", FA3, partial(by_atoms, 1, 1, 1024)),
    Workload("deepspeed/large", FA3, partial(by_atoms, 2, 1024, 4096)),
    Workload("sdpa/small", TORCH, partial(sdpa, 1, 128, 128)),
    Workload("sdpa/decode", TORCH, partial(sdpa, 4, 1, 2048)),
    Workload("sdpa/large", TORCH, partial(sdpa, 4, 4096, 4096)),
    Workload("sdpa/train-small", TORCH, partial(sdpa, 1, 128, 128, grad=True)),
    Workload("sdpa/train-large", TORCH, partial(sdpa, 4, 4096, 4096, grad=True)),
    Workload("sdpa/padded-small", TORCH, partial(sdpa, 2, 128, 128, padded=True)),
    Workload("sdpa/padded-train-large", TORCH, partial(sdpa, 4, 2048, 2048, padded=True, grad=True)),
    Workload("routed/small", TORCH, partial(sdpa, 1, 128, 128, routed=True)),
    Workload("routed/train-small", TORCH, partial(sdpa, 1, 128, 128, grad=True, routed=True)),
    Workload("routed/train-large", TORCH, partial(sdpa, 4, 4096, 4096, grad=True, routed=True)),
    Workload("routed/varlen-small", TORCH, partial(varlen, SHORT)),
    Workload("routed/varlen-large", TORCH, partial(varlen, LONG)),
    Workload("llama/train-small", TRANSFORMERS, partial(llama, train, 1, 128)),
    Workload("llama/train-large", TRANSFORMERS, partial(llama, train, 2, 8192)),
    Workload("llama/train-padded", TRANSFORMERS, partial(llama, train, 8, 2048, padded=True)),
    Workload("llama/generate", TRANSFORMERS, partial(llama, generate, 1, 128), NEW_TOKENS),
    Workload("llama/generate-padded", TRANSFORMERS, partial(llama, generate, 16, 2000, padded=True), NEW_TOKENS),
]
