"""A bundle of options, and a module that attends with them."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from atomattn import checks
from atomattn.backends import choice
from atomattn.training import attention, varlen_attention
from atomattn.training_checks import Options, check_options


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The options of `attention` that are the same for every call of a layer."""

    causal: bool = False
    window: tuple[int, int] | None = None
    chunk: int | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    deterministic: bool = False
    backend: str | None = None
    differentiable: bool = True  # without it, nothing is kept for backward

    def __post_init__(self) -> None:
        options = self.checked()
        checks.softcap(self.softcap)
        checks.flag("differentiable", self.differentiable)
        if self.scale is not None:
            checks.real("scale", self.scale)
        if self.window is not None:
            object.__setattr__(self, "window", (options.left, options.right))
        if self.backend is not None:
            choice.name_of(self.backend)

    @classmethod
    def for_training(cls, *, causal: bool = True, **options: Any) -> "Config":
        """Causal and differentiable."""
        return cls(causal=causal, differentiable=True, **options)

    @classmethod
    def for_inference(cls, *, causal: bool = True, **options: Any) -> "Config":
        """Causal, with neither gradients nor dropout."""
        if options.get("dropout_p"):
            raise ValueError(f"dropout_p must be 0 for inference, not {options['dropout_p']}")
        return cls(causal=causal, differentiable=False, **options)

    def keywords(self) -> dict[str, Any]:
        """For `attention`, `varlen_attention` and `attention_backward`."""
        return {name: getattr(self, name) for name in _KEYWORDS}

    def checked(self) -> Options:
        return check_options(causal_offset=None, **self.keywords())


_KEYWORDS = tuple(field.name for field in dataclasses.fields(Config) if field.name != "differentiable")


class Attention(torch.nn.Module):
    """`attention`, or `varlen_attention` if it is given offsets. Dropout is off in evaluation mode."""

    def __init__(self, config: Config = Config()) -> None:
        super().__init__()
        if not isinstance(config, Config):
            raise TypeError(f"config must be an atomattn.Config, not {type(config).__name__}")
        self.config = config

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *cu_seqlens: Tensor, **options: Any) -> Any:
        """`options` add to the config's, or replace them."""
        options = self.config.keywords() | options | ({} if self.training else {"dropout_p": 0.0})
        attend: Any = varlen_attention if cu_seqlens or "cu_seqlens_q" in options else attention
        with torch.set_grad_enabled(self.config.differentiable and torch.is_grad_enabled()):
            return attend(q, k, v, *cu_seqlens, **options)

    def extra_repr(self) -> str:
        return repr(self.config)
