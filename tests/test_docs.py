"""The manual: its code runs, its excerpts match the examples, and its links resolve.

A page's `python` blocks run as one script. A `py` block is an excerpt of a program in examples/.
"""

import re
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]
FRAMEWORK_IMPORT = r"(?:import|from) (torch|keras|jax|lightning|transformers|xgboost|lightgbm)\b"


def extract_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def parametrize_pages(language=None):
    pages = [page for page in PAGES if language is None or extract_blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def extract_anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@parametrize_pages("python")
def test_code_runs(page, run_script, tmp_path):
    code = "\n".join(extract_blocks(page, "python"))
    for framework in re.findall(FRAMEWORK_IMPORT, code):
        if not find_spec(framework):
            pytest.skip(f"requires {framework}")
    assert "Traceback" not in run_script(code, env={"NESTUNE_STORAGE": str(tmp_path / "stored")}).stdout


@parametrize_pages("py")
def test_excerpts_match_examples(page):
    examples = [set(path.read_text().splitlines()) for path in (ROOT / "examples").glob("*.py")]
    for block in extract_blocks(page, "py"):
        assert not min((set(block.splitlines()) - lines for lines in examples), key=len)


@parametrize_pages()
def test_links_and_example_paths_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in extract_anchors(target), f"{path}#{anchor}"
    for path in re.findall(r"\bexamples/[\w/]+(?:\.\w+)?", page.read_text()):
        assert (ROOT / path).exists(), path


def test_readme_links_every_page():
    names = [page.name for page in DOCS.glob("*.md")]
    assert [name for name in names if f"(docs/{name})" not in README.read_text()] == []


def test_site_navigation_lists_every_page():
    navigation = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"]
    listed_paths = re.findall(r"[\w/-]+\.md", str(navigation))
    assert sorted(DOCS / path for path in listed_paths) == PAGES[1:]


def test_architecture_names_existing_paths():
    for path in re.findall(r"`(\w+/[\w/.]*)`", (DOCS / "architecture.md").read_text()):
        assert any((ROOT / package / path).exists() for package in ("", "runtime", "tuner")), path
