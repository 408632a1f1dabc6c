"""The variants that the benchmark times, and how each library computes them on [B, S, H, D] tensors."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from command import Contender
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from training_contenders import Attend, heads_first

import atomattn

Options = dict[str, Any]
# Whether row i sees key j.
Rule = Callable[[Tensor, Tensor], Tensor]

CHUNK = 1024
DOCUMENT = 700
# An image of 256 tokens starts every 1000.
IMAGE, IMAGE_PERIOD = 256, 1000


def causal(i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def in_runs_of(size: int) -> Rule:
    return lambda i, j: (j <= i) & (i // size == j // size)


def with_images(i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) | ((i // IMAGE_PERIOD == j // IMAGE_PERIOD) & (j % IMAGE_PERIOD < IMAGE))


def image_spans(tokens: Tensor) -> Tensor:
    starts = tokens // IMAGE_PERIOD * IMAGE_PERIOD
    return torch.stack([starts, (starts + IMAGE).clamp(max=len(tokens))], 1) * (tokens < starts + IMAGE)[:, None]


@dataclass(frozen=True)
class Variant:
    """`change` takes the numbers of the heads and of the tokens, and gives what it changes in a causal call."""

    name: str
    change: Callable[[Tensor, Tensor], Options]
    sees: Rule = causal

    def options(self, q: Tensor) -> Options:
        return {"causal": True} | self.change(*(torch.arange(q.shape[dim], device=q.device) for dim in (2, 1)))


def mask_variant(name: str, sees: Rule, form: Callable[[Tensor], Tensor] = lambda mask: mask) -> Variant:
    return Variant(name, lambda _, tokens: {"causal": False, "mask": form(sees(tokens[:, None], tokens))}, sees)


VARIANTS = [
    Variant("softcap", lambda *_: {"softcap": 30.0}),
    Variant("alibi", lambda heads, _: {"alibi_slopes": 2 ** (-8 * (heads + 1) / len(heads))}),
    Variant("sinks", lambda heads, _: {"sinks": heads / 4}),
    Variant("dropout", lambda *_: {"dropout_p": 0.1}),
    Variant("chunk", lambda *_: {"chunk": CHUNK}, in_runs_of(CHUNK)),
    Variant("spans", lambda _, tokens: {"spans": image_spans(tokens)}, with_images),
    mask_variant("mask-causal", causal),
    mask_variant("mask-documents", in_runs_of(DOCUMENT)),
    mask_variant("mask-float", causal, lambda mask: torch.where(mask, 0, -math.inf).bfloat16()),
    Variant("bias", lambda _, tokens: {"mask": (tokens[:, None] - tokens).sin().bfloat16()}),
]


@dataclass(frozen=True)
class VariantContender(Contender):
    # Takes q too. Gives None for a variant that the library lacks.
    prepare: Callable[[Variant, Tensor], Attend | None]
    without_backward: tuple[str, ...] = ()


def prepare_atomattn(variant: Variant, q: Tensor) -> Attend:
    options, (batch, length) = variant.options(q), q.shape[:2]
    if "spans" not in options:
        return heads_first(lambda q, k, v: atomattn.attention(q, k, v, **options))
    offsets = torch.arange(batch + 1, device=q.device) * length
    options["spans"] = options["spans"].repeat(batch, 1)

    def attend(*inputs: Tensor) -> Tensor:
        q, k, v = (x.flatten(0, 1) for x in inputs)
        out: Tensor = atomattn.varlen_attention(q, k, v, offsets, offsets, **options)
        return out.view(inputs[0].shape)

    return attend


def prepare_torch_flash(variant: Variant, q: Tensor) -> Attend | None:
    if (dropout_p := variant.options(q).get("dropout_p")) is None:
        return None

    @heads_first
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout_p, is_causal=True)

    return attend


def prepare_fa2(variant: Variant, q: Tensor) -> Attend | None:
    from flash_attn import flash_attn_func

    has_it = variant.name in ("softcap", "alibi", "dropout")
    return functools.partial(flash_attn_func, **variant.options(q)) if has_it else None


def prepare_fa3(variant: Variant, q: Tensor) -> Attend | None:
    from flash_attn_interface import flash_attn_func

    options = {"softcap": variant.options(q), "chunk": {"causal": True, "attention_chunk": CHUNK}}.get(variant.name)
    return None if options is None else functools.partial(flash_attn_func, **options)


def prepare_flex(variant: Variant, q: Tensor) -> Attend | None:
    options, length = variant.options(q), q.shape[1]
    if "dropout_p" in options:
        return None
    cap, slopes, sinks, bias = map(options.get, ("softcap", "alibi_slopes", "sinks", "mask"))
    blocks = create_block_mask(lambda b, h, i, j: variant.sees(i, j), None, None, length, length, q.device)
    score_mods: dict[str, Any] = {
        "softcap": lambda score, b, h, i, j: cap * torch.tanh(score / cap),
        "alibi": lambda score, b, h, i, j: score + slopes[h] * (j - i),
        "bias": lambda score, b, h, i, j: score + bias[i, j],
    }
    score_mod = score_mods.get(variant.name)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        if sinks is None:
            return flex_attention(q, k, v, score_mod, blocks)
        out, extra = flex_attention(q, k, v, score_mod, blocks, return_aux=AuxRequest(lse=True))
        return (out * (extra.lse - sinks[:, None]).sigmoid()[..., None]).to(q.dtype)

    torch.compiler.reset()  # Or the variants would run into the limit on recompilations.
    return heads_first(torch.compile(attend, dynamic=False, fullgraph=True))


ATOMATTN = VariantContender("atomattn", "atomattn", prepare_atomattn)
PEERS = [
    VariantContender("flash", "torch", prepare_torch_flash),
    VariantContender("FA2", "flash_attn_2_cuda", prepare_fa2),
    VariantContender("FA3", "flash_attn_interface", prepare_fa3, without_backward=("chunk",)),
    VariantContender("Flex", "triton", prepare_flex),
]
