"""The examples in the docs run, their links lead somewhere, and the reference is current."""

import doctest
import re

import pytest

import gputensor as gt
from scripts import write_reference

ROOT = write_reference.PATH.parent.parent
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```", re.S | re.M)
WITH_EXAMPLES = [name for name, page in PAGES.items() if BLOCK.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gt.manual_seed(0)
    names = {"__name__": "__main__"}
    for number, (language, code) in enumerate(BLOCK.findall(PAGES[name].read_text("utf-8"))):
        if language == "python":
            path = tmp_path / f"example_{number}.py"  # Triton reads a kernel's source
            path.write_text(code, "utf-8")
            exec(compile(code, path, "exec"), names)
        else:
            test = doctest.DocTestParser().get_doctest(code, names, name, name, 0)
            assert not doctest.DocTestRunner().run(test, clear_globs=False).failed
            names = test.globs


def leads_somewhere(page, path, anchor):
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
    return anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings(name):
    prose = re.sub(r"```.*?```|`.*?`", "", PAGES[name].read_text("utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose)
    assert [link for link in links if not leads_somewhere(PAGES[name], *link)] == []


def test_every_public_name_has_a_docstring_and_the_reference_is_current():
    stored = write_reference.PATH.read_text("utf-8")
    assert write_reference.reference() == stored, "run python scripts/write_reference.py"
