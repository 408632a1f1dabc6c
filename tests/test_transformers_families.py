"""Families of models that use transformers' attention interface in ways of their own. Each is right, or is refused."""

import copy
import itertools

import pytest
import torch
from launches import counted_launches

transformers = pytest.importorskip("transformers")

from atomattn.integrations.transformers import register  # noqa: E402

register()

LENGTH = 21
TOKENS = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STACK = TOKENS | {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
STACK |= {"initializer_range": 0.2}
TWO_STACKS = TOKENS | {"d_model": 32, "init_std": 0.2}
for side in ("encoder", "decoder"):
    TWO_STACKS |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}

FAMILIES = {
    # A learned bias.
    "t5": TOKENS | {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    # Its decoder is not marked causal, though it claims flash attention.
    "pegasus_x": TWO_STACKS | {"block_size": 8, "num_global_tokens": 2},
    # Neither is this one's, and it claims only eager attention.
    "bigbird_pegasus": TWO_STACKS | {"attention_type": "original_full"},
    # An encoder without the mark, which SDPA would take for causal.
    "splinter": STACK,
    # It computes with a boolean mask.
    "doge": STACK,
    # It appends keys, and additive columns for them to the mask.
    "deepseek_v4": STACK
    | {"head_dim": 32, "q_lora_rank": 16, "o_lora_rank": 8, "o_groups": 2, "sliding_window": 8}
    | {"moe_intermediate_size": 16, "n_routed_experts": 2, "num_experts_per_tok": 2}
    | {"layer_types": ["compressed_sparse_attention"] * 2},
}


def eager_and_ours(family, sizes, kind=transformers.AutoModel):
    config = transformers.AutoConfig.for_model(family, **sizes)
    eager, ours = (kind.from_config(copy.deepcopy(config), attn_implementation=x).eval() for x in ("eager", "atomattn"))
    ours.load_state_dict(eager.state_dict())
    return eager, ours


def states_and_gradients(model, inputs):
    states = model(**inputs).last_hidden_state
    states = states[inputs["attention_mask"].bool()] if "attention_mask" in inputs else states
    return states, torch.autograd.grad(states.sin().mean(), model.parameters(), materialize_grads=True)


@pytest.mark.parametrize(
    ("family", "kind"),
    [*itertools.product(FAMILIES, ["plain", "padded"]), ("doge", "packed"), ("deepseek_v4", "packed")],
)
def test_a_family_matches_eager_attention(family, kind):
    eager, ours = eager_and_ours(family, FAMILIES[family] | {"use_cache": False})
    places, lengths = torch.arange(LENGTH), torch.tensor([[LENGTH], [13], [4]])
    inputs = {"input_ids": torch.randint(3, 128, (3, LENGTH))}
    if kind == "padded":
        inputs["attention_mask"] = (places < lengths).long()
    if kind == "packed":
        inputs["position_ids"] = places % lengths
    if eager.config.is_encoder_decoder:
        inputs |= {f"decoder_{name}": x for name, x in inputs.items()}
    with counted_launches() as counts:
        results = states_and_gradients(ours, inputs)
    # One for each attention layer, less the encoders of the two Pegasus families, which compute their own.
    layers = {"t5": 3, "pegasus_x": 2, "bigbird_pegasus": 2, "splinter": 2, "doge": 2, "deepseek_v4": 2}[family]
    assert counts == {"forward": layers, "backward": layers}
    torch.testing.assert_close(results, states_and_gradients(eager, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["splinter", "doge"])
def test_a_compiled_model_gets_the_same_masks(family):
    eager, ours = eager_and_ours(family, FAMILIES[family] | {"use_cache": False})
    inputs = {"input_ids": torch.randint(3, 128, (3, LENGTH))}
    results = states_and_gradients(torch.compile(ours, backend="eager", fullgraph=True), inputs)
    torch.testing.assert_close(results, states_and_gradients(eager, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["bloom", "roformer", "mpt"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_with_attention_of_its_own_is_refused(family, compiled):
    model = eager_and_ours(family, STACK)[1]
    with pytest.raises(ValueError, match="computes its own attention"):
        torch.compile(model, backend="eager", disable=not compiled)(torch.ones(1, 4, dtype=torch.long))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"indices": torch.zeros(1, 4, 2, dtype=torch.long)}, "top-k"),
        ({"sinks": torch.zeros(1, 2, 4, 1)}, "sinks that vary"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(option, message):
    with pytest.raises(ValueError, match=message):
        eager_and_ours("llama", STACK)[1](torch.ones(1, 4, dtype=torch.long), **option)


def generate_batch(family):
    model = eager_and_ours(family, STACK, transformers.AutoModelForCausalLM)[1]
    batching = transformers.ContinuousBatchingConfig(block_size=16, num_blocks=8, max_batch_tokens=16)
    generation = transformers.GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=-1)
    return model.generate_batch([[5, 6, 7]], generation, continuous_batching_config=batching, progress_bar=False)


def test_generate_batch_refuses_a_mask_that_the_model_makes():
    (result,) = generate_batch("doge").values()
    assert "masks or biases of its own" in result.error


def test_generate_batch_refuses_a_model_that_needs_a_mask():
    with pytest.raises(ValueError, match="not supported for a BloomForCausalLM"):
        generate_batch("bloom")
