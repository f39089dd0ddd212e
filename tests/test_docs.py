"""The docstrings and the manual are held against the code, and every example in them runs."""

import doctest
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcast
from jaxcast._formats.formats import FORMATS, GRIDS, Float

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SCOPE = {"jax": jax, "jnp": jnp, "np": np, "jaxcast": jaxcast}


def run_examples(text, name, scope):
    test = doctest.DocTestParser().get_doctest(text, scope, name, name, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0
    return len(test.examples)


def public_objects():
    """By their names within the package."""
    found = {}
    for name in jaxcast.__all__:
        value = getattr(jaxcast, name)
        if inspect.ismodule(value):
            found |= {f"{name}.{member}": getattr(value, member) for member in value.__all__}
        else:
            found[name] = value
    return found | {"Quantized.to_device": jaxcast.Quantized.to_device}


PUBLIC = public_objects()


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name, tmp_path, monkeypatch):
    value, text = PUBLIC[name], inspect.getdoc(PUBLIC[name])
    if value is not jaxcast.CastError:
        arguments = re.search(r"^Args:\n((?:    .*\n)+)", text, re.M)[1]
        described = re.findall(r"\w+", " ".join(re.findall(r"^    (\S.*?): ", arguments, re.M)))
        assert set(described) == inspect.signature(value).parameters.keys() - {"self"}
    assert inspect.isclass(value) or "\nReturns:\n" in text
    monkeypatch.chdir(tmp_path)
    assert run_examples(text, name, dict(SCOPE))


@pytest.mark.parametrize("kind", [it for it in PUBLIC.values() if inspect.isclass(it)])
def test_examples_of_methods(kind):
    for name, member in vars(kind).items():
        if inspect.isfunction(member) or isinstance(member, property):
            run_examples(member.__doc__ or "", name, dict(SCOPE))


def test_the_api_page_has_every_name_with_its_signature():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    blocks = "".join(re.findall(r"```text\n(.*?)```", text, re.DOTALL))
    listed = dict(re.findall(r"^([\w.]+)\(((?:[^()]|\(\))*)\)", blocks, re.M | re.DOTALL))
    result_types = re.findall(r"^\| `([A-Z]\w+)` \|", text, re.M)
    assert sorted([*listed, *result_types]) == sorted(PUBLIC)
    for name, parameters in listed.items():
        documented = inspect.signature(eval(f"(lambda {parameters}: None)")).parameters.values()
        actual = inspect.signature(PUBLIC[name]).parameters.values()
        assert list(documented) == [it.replace(annotation=it.empty) for it in actual], name


def anchors_of(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\(.*?\)", "", prose), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


FOLDERS = "jaxcast", "csrc", "tests", "benchmarks", "examples", "notebooks", "docs", "locks", ".ci"
PATHS = [
    f"/{path.relative_to(ROOT).as_posix()}"
    for folder in FOLDERS
    for path in (ROOT / folder, *(ROOT / folder).rglob("*"))
]


def files_named(name):
    """A page may leave out the folders that its context makes plain."""
    return [ROOT / path[1:] for path in PATHS if path.endswith("/" + name.rstrip("/"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_path_that_a_page_names(page):
    text = " ".join(page.read_text(encoding="utf-8").split())
    for name in re.findall(r"`([\w./-]+)`", text):
        is_in_a_folder = name.split("/")[0] in FOLDERS or name.startswith("_")
        if name.endswith((".py", ".h", ".cc", ".cu", ".ipynb")) or ("/" in name and is_in_a_folder):
            assert files_named(name), name
    for word, name in re.findall(r"`(\w+)`,? in \[?`([\w./]+\.(?:py|h|cc|cu))`", text):
        texts = (file.read_text(encoding="utf-8") for file in files_named(name))
        assert any(re.search(rf"\b{word}\b", it) for it in texts), f"{word} is not in {name}"


def test_each_make_target_that_a_page_names():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(encoding="utf-8"), re.M)
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert set(re.findall(r"`make ([\w-]+)", text)) <= set(targets)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    assert "```python" not in text, "write examples as pycon, so that they are checked"
    monkeypatch.chdir(tmp_path)
    run_examples("\n".join(re.findall(r"```pycon\n(.*?)```", text, re.DOTALL)), page.name, {})


def test_the_table_of_formats():
    text = (ROOT / "docs/formats.md").read_text(encoding="utf-8")
    rows = {
        row[0]: row[1:]
        for row in re.findall(r"^\| `(\w+)`" + r" \| (.*?)" * 5 + r" \|$", text, re.M)
    }
    assert rows.keys() == (FORMATS | GRIDS).keys() - {"bool"}
    for name, format in (FORMATS | GRIDS).items():
        if isinstance(format, Float):
            specials = {"∞": format.has_inf, "NaN": format.has_nan, "−0": format.has_negative_zero}
            assert rows[name] == (
                str(format.bits),
                str(format.precision),
                f"{format.min:.5g} to {format.max:.5g}",
                f"2^{format.step_exponent}",
                ", ".join(word for word, has in specials.items() if has),
            )
        elif name != "bool":
            ends = f"{format.min} to {format.max}"
            assert rows[name] == (str(format.bits), str(format.precision), ends, "1", "none")
