"""Attention for Hugging Face transformers. After `register()`, pass `attn_implementation="atomattn"`."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager

from atomattn.integrations.transformers import dense, masks, models, paged

__all__ = ["register"]

_switch_attention: Any = ContinuousBatchingManager.switch_to_cb_friendly_attn


def register() -> None:
    AttentionInterface.register("atomattn", _attend)
    # Without a mask function of the same name, models would pass no mask and padding would be attended to.
    AttentionMaskInterface.register("atomattn", masks.create_mask)
    AttentionInterface.register("paged|atomattn", paged.attend)
    ContinuousBatchingManager.switch_to_cb_friendly_attn = _switch_to_paged


def _attend(*arguments: Any, **options: Any) -> tuple[Tensor, None]:
    """From 5.19 on, transformers drops the prefix of our paged name, so `generate_batch` arrives here too."""
    return (paged.attend if "write_index" in options else dense.attend)(*arguments, **options)


def _switch_to_paged(manager: Any, model: Any, *rest: Any, **options: Any) -> None:
    """`generate_batch` would trade our attention for flash-attn, and in later releases refuses all but its own."""
    name = model.config._attn_implementation
    if name == "atomattn":
        if models.written_for(type(model.config.get_text_config())) in ("eager", "own"):
            raise ValueError(f"generate_batch is not supported for a {type(model).__name__}: use generate")
        manager._original_attn_impl = name  # It switches back when it stops.
        model.config._attn_implementation = "paged|atomattn"
    elif name != "paged|atomattn":
        _switch_attention(manager, model, *rest, **options)
