"""Arguments of `append_kv`, and what it must make of them."""

import torch


def arguments(device, dtype=torch.bfloat16, *, tokens=11, pages=5, page_size=4, heads=3, d=64, dv=None):
    shapes = {
        "k": (tokens, heads, d),
        "v": (tokens, heads, dv or d),
        "k_cache": (pages, page_size, heads, d),
        "v_cache": (pages, page_size, heads, dv or d),
    }
    tensors = {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}
    return {**tensors, "slots": torch.randperm(pages * page_size)[:tokens].to(device)}


def expected_caches(k, v, k_cache, v_cache, slots):
    results = []
    for new, old in ((k, k_cache), (v, v_cache)):
        new, result = new.detach().cpu(), old.to("cpu", copy=True)
        pages, page_size = result.shape[:2]
        for token, slot in enumerate(slots.tolist()):
            if 0 <= slot < pages * page_size:
                result[divmod(slot, page_size)] = new[token]
        results.append(result)
    return results


def rotated(heads, cos, sin, positions=None, interleaved=False, **_):
    """By complex multiplication, in float64."""
    heads, cos, sin = (x.cpu().double() for x in (heads, cos, sin))
    angles, rows = cos.shape[1], slice(len(heads)) if positions is None else positions.cpu().clamp(0, len(cos) - 1)
    real = torch.arange(angles) * (1 + interleaved)
    imaginary = real + (1 if interleaved else angles)
    turned = torch.complex(heads[..., real], heads[..., imaginary]) * torch.complex(cos, sin)[rows, None]
    result = heads.clone()
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result
