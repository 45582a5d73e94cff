"""The manual's code runs, its links lead somewhere, and the tests that it names exist."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize("page", filter(code_of, PAGES), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    """A page's blocks are one script. If that has tests, they are run."""
    code = code_of(page)
    (tmp_path / "page.py").write_text(code)
    command = [sys.executable, *["-m", "pytest"] * ("def test_" in code), "page.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text = page.read_text()
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), f"{name}#{anchor}"
    assert [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in tests] == []


def test_each_message_of_troubleshooting_is_one_that_raymx_has():
    source = "".join(path.read_text() for path in (ROOT / "raymx").rglob("*.py"))
    cells = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text())
    messages = [each for cell in cells for each in re.findall("`(.*?)`", cell) if not each.startswith("lib")]
    assert messages and [each for each in messages if each not in source] == []
