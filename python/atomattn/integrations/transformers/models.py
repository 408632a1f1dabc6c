"""What a model was written for. transformers checks that for its own attentions, but lets any model take our name."""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any, Literal

import torch
from transformers import PreTrainedModel

# Strings, since the compiler does not keep the identity of an enum that it is given as a constant.
WrittenFor = Literal[
    "flash",  # The model hands its masks to attention unread.
    "sdpa",  # It may compute with a boolean mask.
    "eager",  # It needs additive masks, and they alone say what is hidden.
    "own",  # It never calls transformers' attention interface.
]


def refuse_unsupported(options: dict[str, Any]) -> None:
    if options.get("output_attentions"):
        raise ValueError("output_attentions must be False: the weights are never stored. Use 'eager' attention")
    if options.get("indices") is not None or options.get("block_indices") is not None:
        raise ValueError("top-k sparse attention is not supported: use another attn_implementation for this model")
    if options.get("sinks") is not None:
        raise ValueError("sinks that vary by token are not supported: use another attn_implementation for this model")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def written_for(config_class: type) -> WrittenFor:
    return _look_up(config_class)


@functools.cache
def _look_up(config_class: type) -> WrittenFor:
    for base in config_class.__mro__:
        modeling = sys.modules.get(base.__module__.replace(".configuration_", ".modeling_"))
        if modeling is not None and (models := _models_of(base, modeling)):
            break
    else:
        return "sdpa"

    flash, sdpa = any(x._supports_flash_attn for x in models), any(x._supports_sdpa for x in models)
    # A model that is made of others may leave the attention to them.
    delegates = getattr(config_class, "sub_configs", None) and (flash or sdpa)
    makes_masks = hasattr(modeling, "create_causal_mask") or hasattr(modeling, "create_bidirectional_mask")
    if makes_masks and not hasattr(modeling, "ALL_ATTENTION_FUNCTIONS") and not delegates:
        return "own"
    return "flash" if flash else "sdpa" if sdpa else "eager"


def _models_of(config_class: type, modeling: ModuleType) -> list[type[PreTrainedModel]]:
    """The models that take this config or, where it configures just a part of one, all that the module defines."""
    classes: list[Any] = list(filter(inspect.isclass, vars(modeling).values()))
    models = [x for x in classes if x.__module__ == modeling.__name__ and PreTrainedModel in x.__mro__[1:]]
    return [x for x in models if x.config_class is config_class] or models
