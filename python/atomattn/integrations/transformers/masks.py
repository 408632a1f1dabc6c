"""The mask of one forward pass. Where the model allows it, the usual ones hold nothing for each pair of tokens."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from atomattn.integrations.transformers.models import written_for


@dataclass(frozen=True)
class CausalMask:
    """Passes through a model in place of a [B, 1, Sq, Sk] tensor."""

    shape: tuple[int, int, int, int]
    offset: int  # the first query's place among the keys
    window: int | None
    padding: Tensor | None = None  # [B, 1, 1, Sk], true for real keys
    documents: Tensor | None = None  # the offsets of packed documents, over the whole batch

    ndim = 4

    def contiguous(self) -> "CausalMask":
        return self


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | CausalMask | None = None,
    **options: Any,
) -> Tensor | CausalMask | None:
    """A model that may read its masks gets the kind that it was written for.

    Returns None only if nothing is hidden. SDPA also drops a plain causal mask and trusts the layer's `is_causal`,
    which some models do not set.
    """
    if isinstance(attention_mask, CausalMask):
        return attention_mask  # `generate` makes a static cache's mask early, and the model then passes it again.
    config_class = type(options.get("config"))
    style = written_for(config_class)
    if style == "own":
        raise ValueError(
            f"the model of a {config_class.__name__} computes its own attention: use another attn_implementation"
        )
    arguments: Any = batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask
    if style == "eager":
        return masking_utils.eager_mask(*arguments, **options)  # type: ignore[no-any-return]
    if style == "sdpa":
        options["allow_is_causal_skip"] = options.get("allow_is_causal_skip", True) and q_length == 1
        return masking_utils.sdpa_mask(*arguments, **options)  # type: ignore[no-any-return]

    shape = batch_size, 1, q_length, kv_length
    if mask_function is masking_utils.bidirectional_mask_function and options.get("allow_is_bidirectional_skip"):
        padding = _padding(attention_mask, kv_length, kv_offset)
        return None if padding is None else padding.expand(shape)

    # A static cache keeps its length on the device, where the band cannot follow it.
    if not isinstance(q_offset, Tensor) and (band := _recognise(mask_function, options)) is not None:
        (window, document_ids), offset = band, q_offset - kv_offset
        if document_ids is not None:
            return CausalMask(shape, 0, window, documents=_offsets_of(document_ids))
        padding = _padding(attention_mask, kv_length, kv_offset)
        if window is not None and window >= offset + q_length:
            window = None
        if q_length == 1 and offset == kv_length - 1 and padding is None and window is None:
            return None
        return CausalMask(shape, offset, window, padding)

    options |= {"allow_is_causal_skip": False}
    return masking_utils.sdpa_mask(*arguments, **options)  # type: ignore[no-any-return]


def _padding(attention_mask: Tensor | None, kv_length: int, kv_offset: int) -> Tensor | None:
    """As transformers does for its own kernels, this looks at the mask, to spare every layer one that hides nothing."""
    padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padded is None:
        return None
    keys = padded if padded.shape[1] == kv_length else padded[:, kv_offset : kv_offset + kv_length]
    return None if not is_tracing(keys) and keys.all() else keys[:, None, None]


def _recognise(mask_function: Callable[..., Any], options: dict[str, Any]) -> tuple[int | None, Tensor | None] | None:
    """The window and the tokens' document ids, if the mask is causal with nothing else to it."""
    # A model forbids the skip when it needs a tensor to work on. Packing forbids it too.
    may_skip = options.get("allow_is_causal_skip", True)
    if mask_function is masking_utils.causal_mask_function:
        return (None, None) if may_skip else None
    if torch.compiler.is_compiling():  # The compiler cannot look into closures.
        is_sliding = may_skip and getattr(options.get("config"), "attention_chunk_size", None) is None
        return (options["local_size"], None) if is_sliding and options.get("local_size") else None

    terms = _terms_of(mask_function)
    if terms.pop("causal_mask_function", None) is None:
        return None
    window = terms.pop("sliding_window_overlay", {}).get("sliding_window")
    document_ids = terms.pop("packed_sequence_mask_function", {}).get("packed_sequence_mask")
    if terms or options.get("use_vmap") or not (may_skip or document_ids is not None):
        return None
    return window, document_ids


def _terms_of(function: Callable[..., Any]) -> dict[str, dict[str, Any]]:
    """The functions that `and_masks` has joined, by the name of what made them, with the values that they hold."""
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        return {"unknown": {}}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    maker, values = function.__qualname__.partition(".")[0], {name: cell.cell_contents for name, cell in cells}
    if maker == "remap_positions_for_packed_sequence":  # Within a document, that changes no distance.
        return _terms_of(values["mask_function"])
    if maker != "and_masks":
        return {maker: values}
    return {name: held for term in values["mask_functions"] for name, held in _terms_of(term).items()}


def _offsets_of(document_ids: Tensor) -> Tensor:
    """Where the documents of [B, S] ids start once the rows are laid end to end. Waits for the GPU."""
    starts = torch.nn.functional.pad(document_ids.diff() != 0, (1, 0), value=True).flatten()
    return torch.where(torch.nn.functional.pad(starts, (0, 1), value=True))[0]
