"""Attention for Hugging Face transformers. After `register()`, pass `attn_implementation="atomattn"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from atomattn.integrations.transformers import dense, masks, paged

__all__ = ["register"]


def register() -> None:
    AttentionInterface.register("atomattn", dense.attend)
    # Without a mask function of the same name, models would pass no mask and padding would be attended to.
    AttentionMaskInterface.register("atomattn", masks.create_mask)
    # `generate_batch` switches a model to this name.
    AttentionInterface.register("paged|atomattn", paged.attend)
