"""Tiny models with random weights, held to transformers' eager attention."""

import copy
import functools

import pytest
import torch
from accuracy import assert_accurate
from launches import counted_launches

from atomattn.compat import flash_attn, flash_attn_3

transformers = pytest.importorskip("transformers")

from atomattn.integrations.transformers import masks, register  # noqa: E402

register()

LAYERS, LENGTH, NEW_TOKENS, WINDOW = 2, 21, 6, 8
# Weights this large make attention sharp, so that a wrong mask, cap or sink shows.
SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.12,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": ALTERNATING | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 32},
    "gemma4_text": ALTERNATING | {"global_head_dim": 512, "hidden_size_per_layer_input": 0},
    # Every token takes every expert, since a rounding must not change the choice.
    "gpt_oss": ALTERNATING | {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"},
}
every_model = pytest.mark.parametrize("name", MODELS)


@functools.cache
def eager_model(name, device):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    for parameter_name, parameter in model.named_parameters():
        parameter.data = (torch.randn_like(parameter) if "sinks" in parameter_name else parameter).bfloat16().float()
    return model.to(device).eval()


def converted(model, dtype, implementation):
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.set_attn_implementation(implementation)
    return model


@pytest.fixture
def models(name, device):
    """Ours, and a check of any result against the rows that `compute(model)` gives with eager attention.

    The GPU runs bfloat16 under the accuracy rule. The CPU runs float32, which shows smaller faults.
    """
    exact, dtype = eager_model(name, device), torch.bfloat16 if device.type == "cuda" else torch.float32

    def check(result, compute):
        if dtype == torch.float32:
            torch.testing.assert_close(result, compute(exact), rtol=1e-4, atol=1e-4)
        else:
            assert_accurate(
                result.to(dtype), compute(converted(exact, dtype, "eager")).to(dtype), compute(exact).double()
            )

    return converted(exact, dtype, "atomattn"), check


def make_inputs(kind, device):
    tokens, places = torch.randint(2, 128, (3, LENGTH), device=device), torch.arange(LENGTH, device=device)
    lengths = torch.tensor([[LENGTH], [13], [4]], device=device)
    return {"input_ids": tokens} | {
        "plain": {},
        "right-padded": {"attention_mask": (places < lengths).long()},
        "left-padded": {"attention_mask": (places >= LENGTH - lengths).long()},
        "packed": {"position_ids": places % lengths},
    }[kind]


def logits_and_gradients(model, inputs, **more):
    logits = model(**inputs, **more, use_cache=False).logits
    logits = logits[inputs["attention_mask"].bool()] if "attention_mask" in inputs else logits.flatten(0, 1)
    targets = torch.arange(len(logits), device=logits.device) % 128
    gradients = torch.autograd.grad(torch.nn.functional.cross_entropy(logits.float(), targets), model.parameters())
    return logits.detach(), torch.cat([x.flatten() for x in gradients])


@every_model
@pytest.mark.parametrize("kind", ["plain", "right-padded", "left-padded", "packed"])
def test_training(models, device, kind):
    (model, check), inputs = models, make_inputs(kind, device)
    with counted_launches() as counts:
        logits, gradients = logits_and_gradients(model, inputs)
    assert counts == {"forward": LAYERS, "backward": LAYERS}
    expected = functools.cache(lambda eager: logits_and_gradients(eager, inputs))
    check(logits, lambda eager: expected(eager)[0])
    check(gradients, lambda eager: expected(eager)[1])


@every_model
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["plain", "left-padded"])
def test_generate(models, device, kind, cache):
    (model, check), inputs = models, make_inputs(kind, device)
    mask = inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    options = {"max_new_tokens": NEW_TOKENS, "output_logits": True, "return_dict_in_generate": True}
    with counted_launches() as counts:
        result = model.generate(**inputs, **options, cache_implementation=cache, disable_compile=True)
    assert counts == {"forward": LAYERS * NEW_TOKENS}

    @torch.no_grad()
    def in_one_pass(eager):
        real = torch.nn.functional.pad(mask, (0, NEW_TOKENS), value=1)
        logits = eager(result.sequences, attention_mask=real, position_ids=(real.cumsum(1) - 1).clamp(min=0)).logits
        return logits[:, LENGTH - 1 : -1]

    check(torch.stack(result.logits, 1), in_one_pass)


# transformers' paged cache has one head size, which rules out Gemma 4.
@pytest.mark.parametrize("name", [name for name in MODELS if name != "gemma4_text"])
def test_generate_batch(models, name, device):
    """The budget cuts prompts into chunks, and there are fewer places than prompts. The GPU replays graphs."""
    model, check = models
    prompts = [torch.randint(2, 128, (length,)).tolist() for length in (37, 3, 16, 22)]
    batching = transformers.ContinuousBatchingConfig(
        block_size=16,
        num_blocks=32,
        max_batch_tokens=24,
        max_requests_per_batch=3,
        return_logprobs=True,
        use_cuda_graph=device.type == "cuda" and name != "gpt_oss",  # Its eager experts wait for the GPU.
    )
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    with counted_launches() as counts:
        results = model.generate_batch(prompts, generation, continuous_batching_config=batching, progress_bar=False)
    # All of Mistral's layers have a window, and later releases of transformers gather the keys of every layer.
    in_place = name != "mistral" and not hasattr(batching, "page_size")
    assert counts["paged" if in_place else "forward"] > 0
    assert model.config._attn_implementation == "atomattn"
    assert sorted(result.prompt_ids for result in results.values()) == sorted(prompts)

    @torch.no_grad()
    def in_one_pass(eager):
        chosen = []
        for result in results.values():
            tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
            logprobs = eager(tokens).logits[0, -NEW_TOKENS - 1 : -1].float().log_softmax(-1)
            chosen.append(logprobs.gather(1, tokens[0, -NEW_TOKENS:, None]))
        return torch.cat(chosen).flatten()

    check(torch.tensor([result.logprobs for result in results.values()], device=device).flatten(), in_one_pass)


@pytest.mark.parametrize("name", ["mistral"])
@pytest.mark.parametrize("kind", ["plain", "left-padded"])
@pytest.mark.parametrize(("package", "version"), [(flash_attn, 2), (flash_attn_3, 3)], ids=["fa2", "fa3"])
def test_transformers_finds_the_installed_flash_attention(
    models, device, own_imports, monkeypatch, kind, package, version
):
    monkeypatch.setattr(transformers.utils.import_utils, "is_torch_cuda_available", lambda: True)
    (ours, check), inputs = models, make_inputs(kind, device)
    package.install()
    options = {"attn_implementation": f"flash_attention_{version}", "dtype": ours.dtype}
    model = transformers.AutoModelForCausalLM.from_config(ours.config, **options).to(device).eval()
    model.load_state_dict(ours.state_dict())
    with counted_launches() as counts:
        gradients = logits_and_gradients(model, inputs)[1]
    assert counts == {"forward": LAYERS, "backward": LAYERS}
    check(gradients, lambda eager: logits_and_gradients(eager, inputs)[1])


@pytest.mark.parametrize("name", ["mistral"])
@pytest.mark.parametrize("padded", [False, True])
def test_given_offsets_separate_documents(models, device, padded):
    (model, check), inputs = models, make_inputs("packed", device)
    offsets = torch.where(torch.nn.functional.pad(inputs["position_ids"].flatten(), (0, 1)) == 0)[0]
    # With a cache or a mask, transformers does not look for documents itself.
    mask = (torch.arange(LENGTH, device=device) < LENGTH - padded).expand(3, -1)
    with torch.no_grad():
        logits = model(**inputs, attention_mask=mask, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
        check(logits[mask], lambda eager: eager(**inputs, use_cache=False).logits[mask])


@pytest.mark.parametrize("name", ["llama"])
def test_a_mask_of_the_users_own(models, device):
    (model, check), inputs = models, make_inputs("plain", device)
    hidden = (torch.rand(3, 1, LENGTH, LENGTH, device=device) < 0.5) & ~torch.eye(LENGTH, device=device).bool()
    mask = torch.zeros_like(hidden, dtype=model.dtype).masked_fill(hidden, -torch.inf)
    with torch.no_grad():
        check(model(**inputs, attention_mask=mask).logits, lambda eager: eager(**inputs, attention_mask=mask).logits)


@pytest.mark.parametrize("name", ["gemma2"])
def test_compiles_as_one_graph(models, device):
    (model, check), inputs = models, make_inputs("right-padded", device)
    with counted_launches() as counts:
        gradients = logits_and_gradients(torch.compile(model, backend="aot_eager", fullgraph=True), inputs)[1]
    assert counts == {"forward": LAYERS, "backward": LAYERS}
    check(gradients, lambda eager: logits_and_gradients(eager, inputs)[1])


@pytest.mark.parametrize("kind", ["plain", "left-padded", "packed"])
def test_usual_masks_hold_nothing_for_each_pair(kind):
    config, inputs = (
        converted(eager_model("mistral", "cpu"), torch.float32, "atomattn").config,
        make_inputs(kind, "cpu"),
    )
    arguments = config, torch.empty(3, LENGTH, 0), inputs.get("attention_mask"), None, inputs.get("position_ids")
    mask = transformers.masking_utils.create_sliding_window_causal_mask(*arguments)
    assert isinstance(mask, masks.CausalMask)
    assert mask.window == WINDOW


def test_overlays_on_the_mask_are_kept():
    """Tokens of one image see each other."""
    blocks = torch.tensor([[-1, 0, 0, 0, -1, 1, 1]])

    def create(implementation):
        config = converted(eager_model("llama", "cpu"), torch.float32, implementation).config
        return transformers.masking_utils.create_causal_mask(
            config, torch.empty(1, 7, 0), None, None, block_sequence_ids=blocks
        )

    assert torch.equal(create("atomattn"), create("eager") == 0)
