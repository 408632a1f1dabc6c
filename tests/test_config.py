"""`Config`, the module that takes one, and backward without forward's results."""

import dataclasses

import pytest
import torch
from accuracy import assert_same_bits
from problems import SHORT, make_problem

import atomattn
from atomattn import Attention, Config

OPTIONS = {"window": (40, 0), "chunk": 100, "scale": 0.2}
layouts = pytest.mark.parametrize("lengths", SHORT.values(), ids=SHORT)


def test_a_config_is_a_frozen_value():
    config = Config.for_training(window=[7, 0])
    assert {config} == {Config(causal=True, window=(7, 0))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.causal = False


@pytest.mark.parametrize(
    "option",
    [{"window": 7}, {"dropout_p": 0.1}, {"backend": "abacus"}, {"chunk": 0}, {"softcap": -1.0}, {"scale": "1"}],
    ids=str,
)
def test_a_bad_option_is_refused_at_once(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        Config.for_inference(**option)


@layouts
def test_the_module_trains_with_its_options(device, lengths):
    problem, module = make_problem(lengths, device, causal=True, **OPTIONS), Attention(Config.for_training(**OPTIONS))
    problem.check(problem.differentiate(lambda *inputs: module(*inputs, *problem.offsets.values(), return_lse=True)))


def test_dropout_follows_the_mode(device):
    inputs, module = make_problem((20, 30), device).inputs, Attention(Config(dropout_p=0.5))
    assert not torch.equal(module(*inputs), atomattn.attention(*inputs))
    assert_same_bits(module.eval()(*inputs), atomattn.attention(*inputs))


def test_inference_keeps_nothing_for_backward_and_compiles(device):
    inputs = [x.requires_grad_() for x in make_problem((20, 30), device).inputs]
    out = torch.compile(Attention(Config.for_inference()), backend="aot_eager", fullgraph=True)(*inputs)
    assert not out.requires_grad
    assert_same_bits(out, atomattn.attention(*inputs, causal=True))


@layouts
def test_backward_recomputes_what_it_is_not_given(device, lengths):
    problem = make_problem(lengths, device, causal=True, with_grad_lse=True)
    out, lse = problem.attend(*problem.inputs)
    assert_same_bits(problem.backward(None, None, deterministic=True), problem.backward(out, lse, deterministic=True))
    with pytest.raises(TypeError, match="lse must be a tensor"):
        problem.backward(out, None)
