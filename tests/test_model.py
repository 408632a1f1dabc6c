"""A real pretrained model. Its attention has sinks, outliers and sharp peaks, which random inputs lack."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from batches import make_batch_from_sequence

transformers = pytest.importorskip("transformers")

EXAMPLE = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / "generate.py")))


@pytest.fixture(scope="module")
def model(pytestconfig):
    return transformers.AutoModelForCausalLM.from_pretrained(pytestconfig.getoption("model"), dtype=torch.float32)


@pytest.fixture(scope="module")
def prompts(pytestconfig):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pytestconfig.getoption("model"))
    return [EXAMPLE.encode(tokenizer, prompt) for prompt in EXAMPLE.PROMPTS]


def capture_layers(model, tokens):
    """Each layer's q, k and v as [T,H,D], and its scale."""
    layers, sdpa = [], transformers.AttentionInterface()["sdpa"]

    def record(module, query, key, value, mask, **options):
        layers.append((*(x[0].transpose(0, 1) for x in (query, key, value)), options["scaling"]))
        return sdpa(module, query, key, value, mask, **options)

    transformers.AttentionInterface.register("record", record)
    model.set_attn_implementation("record")
    with torch.no_grad():
        model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1)
    return layers


@pytest.fixture(scope="module")
def layers(model, prompts):
    return capture_layers(model, [token for prompt in prompts for token in prompt])


def test_example_generates_the_tokens_of_transformers(model, prompts):
    model.set_attn_implementation("sdpa")
    expected = []
    for prompt in prompts:
        tokens = torch.tensor([prompt])
        answer = model.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=False, max_new_tokens=12)
        expected.append(answer[0, len(prompt) :].tolist())
    # Fewer places than prompts, and a budget below every prompt's length: pages are reused and prefills chunked.
    assert EXAMPLE.generate(model, prompts, max_new_tokens=12, max_requests=3, max_tokens=32) == expected


def test_captured_activations_pass_the_accuracy_rule(device, dtype, layers):
    for *qkv, scale in layers:
        q, k, v = (x.to(device, dtype) for x in qkv)
        length = len(q)
        requests = [(length, length), (1, length), (4, length - 9), (10, length // 2), (50, length - 30)]
        batch = make_batch_from_sequence(requests, q, k, v)
        batch.check(*batch.attend(scale=scale), scale=scale)
