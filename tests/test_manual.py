"""The manual's examples run, its signatures are the code's, and its links lead somewhere."""

import ast
import doctest
import functools
import inspect
import re
import sys
from pathlib import Path

import pytest
import torch

import atomattn

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```py(?:thon|con)\n(.*?)^```", page.read_text(), re.M | re.S)


def is_signature(block):
    return ", *," in block


def run_examples(page, device, **names):
    """A page's examples share their names. Without a GPU, those that are about one are left out."""
    for block in blocks(ROOT / page):
        if is_signature(block) or (device.type == "cpu" and re.search(r"torch\.cuda|triton", block)):
            continue
        block = block.replace('"cuda"', f'"{device.type}"')
        if block.startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(block, names, page, page, 0)
            assert not doctest.DocTestRunner().run(session).failed
        else:
            exec(compile(block, page, "exec"), names)
    return names


def given_names(device, *shape):
    """What the pages without a whole example take for granted."""
    inputs = (torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True) for _ in range(3))
    return {"torch": torch, "atomattn": atomattn, **dict(zip("qkv", inputs, strict=True))}


@pytest.mark.parametrize("page", ["docs/serving.md", "docs/training.md"])
def test_guides(device, page):
    assert run_examples(page, device)["out"].isfinite().all()


@pytest.mark.cuda
def test_readme():
    assert run_examples("README.md", torch.device("cuda"))["out"].isfinite().all()


def test_backends(device):
    names = run_examples("docs/backends.md", device, **given_names(device, 1, 2, 40, 64))
    assert [call.kind for call in names["stats"].calls] == ["forward", "backward"]


def test_switching(own_imports):
    pytest.importorskip("transformers")
    cpu = torch.device("cpu")
    names = run_examples("docs/switching.md", cpu, **given_names(cpu, 1, 40, 2, 64))
    assert sys.modules["flash_attn"] is names["flash_attn"]


def signatures():
    for block in filter(is_signature, (block for page in PAGES for block in blocks(page))):
        yield from re.findall(r"^([\w.]+)\((.*?)\)(?: ->.*?|  #.*?)?$", block, re.M | re.S)


@pytest.mark.parametrize(("name", "text"), list(signatures()), ids=[name for name, _ in signatures()])
def test_signature(name, text):
    function = functools.reduce(getattr, name.split("."), atomattn)
    actual = {name: x for name, x in inspect.signature(function).parameters.items() if name != "self"}
    arguments = ast.parse(f"def f({text.removesuffix('...')}): pass").body[0].args
    listed = [argument.arg for argument in arguments.args + arguments.kwonlyargs]
    assert listed == [name for name in actual if name in listed or not text.endswith("...")]
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        value = (
            inspect.Parameter.empty if default is None else eval(ast.unparse(default), vars(atomattn), {"torch": torch})
        )
        assert actual[argument.arg].default == value


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text()
        headings = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in re.findall(r"^#+ (.*)", text, re.M)]
        assert not anchor or anchor in headings
