"""How each library computes a training workload's forward pass. Autograd gives the backward one."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from command import Contender
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from training_workloads import Workload

import atomattn

# Takes q, k and v, and returns the output in their layout.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

# Plain attention keeps several tensors of this many elements.
MAX_PLAIN_SCORES = 2**30


@dataclass(frozen=True)
class TrainingContender(Contender):
    # Gives None for a workload that the library cannot run.
    prepare: Callable[[Workload, str], Attend | None]


def forward(attend: Attend, q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor) -> list[Tensor]:
    return [attend(q, k, v)]


def forward_and_backward(attend: Attend, q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad_out)]


# Each pass's function, and its work in forward passes.
PASSES = {"fwd": (forward, 1.0), "both": (forward_and_backward, 3.5)}


def heads_first(attend: Attend) -> Attend:
    return lambda q, k, v: attend(q.transpose(-3, -2), k.transpose(-3, -2), v.transpose(-3, -2)).transpose(-3, -2)


def offsets_of(workload: Workload, device: str) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(workload.lengths)], dtype=torch.int32, device=device)


def prepare_atomattn(workload: Workload, device: str) -> Attend:
    if workload.is_dense:
        return heads_first(lambda q, k, v: atomattn.attention(q, k, v, causal=workload.causal))
    offsets = offsets_of(workload, device)
    return lambda q, k, v: atomattn.varlen_attention(q, k, v, offsets, offsets, causal=workload.causal)


def prepare_plain(workload: Workload, device: str) -> Attend | None:
    if workload.scores > MAX_PLAIN_SCORES:
        return None
    longest, group = max(workload.lengths), workload.heads_q // workload.heads_kv
    future = torch.ones(longest, longest, dtype=torch.bool, device=device).triu(1)

    @heads_first
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if group > 1:
            k, v = k.repeat_interleave(group, -3), v.repeat_interleave(group, -3)
        scores, length = (q * workload.head_dim**-0.5) @ k.mT, q.shape[-2]
        if workload.causal:
            scores = scores.masked_fill(future[:length, :length], -math.inf)
        return scores.softmax(-1) @ v

    if workload.is_dense:
        return attend
    return lambda *inputs: torch.cat(list(map(attend, *(torch.split(x, workload.lengths) for x in inputs))))


def sdpa(backend: SDPBackend, workload: Workload) -> Attend:
    @heads_first
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=workload.causal, enable_gqa=workload.heads_q > workload.heads_kv
            )

    return attend


def packed(attend: Callable[..., Tensor], workload: Workload, device: str) -> Attend:
    offsets, longest = offsets_of(workload, device), max(workload.lengths)
    return lambda q, k, v: attend(q, k, v, offsets, offsets, longest, longest)


def prepare_cudnn(workload: Workload, device: str) -> Attend | None:
    # torch has no public route to cuDNN for packed input.
    return sdpa(SDPBackend.CUDNN_ATTENTION, workload) if workload.is_dense else None


def prepare_torch_flash(workload: Workload, device: str) -> Attend:
    if workload.is_dense:
        return sdpa(SDPBackend.FLASH_ATTENTION, workload)
    options: dict[str, Any] = {"window_size": (-1, 0 if workload.causal else -1)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # torch 2.11 takes groups without being asked.
        options["enable_gqa"] = True
    return packed(functools.partial(varlen_attn, **options), workload, device)


def prepare_fa3(workload: Workload, device: str) -> Attend:
    import flash_attn_interface as fa3

    if workload.is_dense:
        return functools.partial(fa3.flash_attn_func, causal=workload.causal)
    return packed(functools.partial(fa3.flash_attn_varlen_func, causal=workload.causal), workload, device)


ATOMATTN = TrainingContender("atomattn", "atomattn", prepare_atomattn)
PLAIN = TrainingContender("plain", "torch", prepare_plain)
PEERS = [
    TrainingContender("cuDNN", "torch", prepare_cudnn),
    TrainingContender("flash", "torch", prepare_torch_flash),
    TrainingContender("FA3", "flash_attn_interface", prepare_fa3),
]
