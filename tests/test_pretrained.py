"""Real checkpoints under `attn_implementation="atomattn"` give what they give with eager attention, on the CPU."""

import pytest
import torch
from launches import counted_launches

transformers = pytest.importorskip("transformers")

from atomattn.integrations.transformers import register  # noqa: E402

register()

TEXTS = ["The quick brown fox jumps over the lazy dog, and then it", "Paris is the capital of"]


def load(kind, name, padding_side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=padding_side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = kind.from_pretrained(name, attn_implementation="atomattn", dtype=torch.float32)
    return model, tokenizer(TEXTS, padding=True, return_tensors="pt")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_language_models_generate_the_same(pytestconfig, family):
    name = "distilbert/distilgpt2" if family == "gpt2" else pytestconfig.getoption("model")
    model, inputs = load(transformers.AutoModelForCausalLM, name, "left")
    options = {"do_sample": False, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with counted_launches() as counts:
        result = model.generate(**inputs, **options)
    assert counts == {"forward": 4 * model.config.num_hidden_layers}
    model.set_attn_implementation("eager")
    expected = model.generate(**inputs, **options)
    assert torch.equal(result.sequences, expected.sequences)
    torch.testing.assert_close(result.logits, expected.logits, rtol=1e-4, atol=1e-3)


def test_bert_gives_the_same_states_and_gradients():
    model, inputs = load(transformers.BertModel, "sentence-transformers/all-MiniLM-L6-v2", "right")

    def run():
        states = model(**inputs).last_hidden_state[inputs["attention_mask"].bool()]
        return states, torch.autograd.grad(states.sin().mean(), model.encoder.parameters())

    with counted_launches() as counts:
        results = run()
    assert counts == {"forward": 6, "backward": 6}
    model.set_attn_implementation("eager")
    torch.testing.assert_close(results, run(), rtol=1e-4, atol=1e-5)
