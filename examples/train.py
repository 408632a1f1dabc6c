"""Trains a small transformer, with atomattn or with torch's SDPA, on sequences that it generates.

    python examples/train.py
    python examples/train.py --sdpa

Each token is a fixed function of the token two places before it, or now and then random. The last token alone says
nothing about the next, so the loss falls only if attention and its gradients work.
"""

import argparse
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

import atomattn

VOCABULARY, LAG, NOISE = 16, 2, 0.1
LAYERS, HEADS_Q, HEADS_KV, HEAD_DIM = 2, 4, 2, 32
WIDTH = HEADS_Q * HEAD_DIM

# Causal attention on [B, H, S, D] tensors.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def attend_with_atomattn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return atomattn.attention(q, k, v, causal=True)


def attend_with_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def rotate(x: Tensor) -> Tensor:
    """Rotary position embedding."""
    rates = 100 ** -torch.linspace(0, 1, HEAD_DIM // 2, device=x.device)
    angles = torch.arange(x.shape[2], device=x.device)[:, None] * rates
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], -1)


class Block(nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.to_heads = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, (HEADS_Q + 2 * HEADS_KV) * HEAD_DIM))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.to_heads(x).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)
        q, k, v = heads.split([HEADS_Q, HEADS_KV, HEADS_KV], 1)
        x = x + self.from_heads(self.attend(rotate(q), rotate(k), v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)  # type: ignore[no-any-return]


def generate(successors: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.randint(VOCABULARY, (batch, length))
    is_noise = torch.rand(batch, length) < NOISE
    for first in range(LAG, length - LAG + 1, LAG):
        places = slice(first, first + LAG)
        tokens[:, places] = tokens[:, places].where(is_noise[:, places], successors[tokens[:, first - LAG : first]])
    return tokens


def train(attend: Attend, device: torch.device, *, steps: int, batch: int, length: int) -> Iterator[float]:
    """Yields each step's loss. The weights and the data are the same in every run."""
    torch.manual_seed(0)
    blocks = [Block(attend) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=2e-3)
    data = generate(torch.randperm(VOCABULARY), steps * batch, length).to(device)
    for tokens in data.view(steps, batch, length):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = functional.cross_entropy(model(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        yield loss.item()


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sdpa", action="store_true", help="use torch's scaled_dot_product_attention")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=256 if device.type == "cuda" else 32)
    args = parser.parse_args()

    print(f"Training on {device.type}. Guessing has a loss of {math.log(VOCABULARY):.3f}.")
    attend = attend_with_sdpa if args.sdpa else attend_with_atomattn
    for step, loss in enumerate(train(attend, device, steps=args.steps, batch=args.batch, length=args.length), 1):
        if step % 10 == 0 or step == args.steps:
            print(f"step {step:4}  loss {loss:.3f}")


if __name__ == "__main__":
    main()
