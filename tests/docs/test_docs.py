import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from docs.reference import BUILDERS
from docs.run_page import BLOCK
from support.server import build_default_reply

import voirdire

TEST_DIRECTORY = Path(__file__).parent
ROOT = TEST_DIRECTORY.parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def reply_in_requested_form(request):
    prompt = " ".join(message["content"] for message in request.messages)
    if not request.schema and re.search(r"\bYes\b.*\bNo\b", prompt):
        return "Yes" if len(prompt) % 2 else "No"
    return build_default_reply(request)


@pytest.mark.slow
@pytest.mark.timeout(600)
@parametrize_pages([page for page in PAGES if BLOCK.search(page.read_text())])
def test_examples_run(page, server, tmp_path):
    server.script = reply_in_requested_form
    (tmp_path / "work").mkdir()
    environment = {
        **os.environ,
        "SCRIPTED_SERVER": f"{server.url}/v1",
        "PYTHONPATH": str(TEST_DIRECTORY / "startup"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    command = [sys.executable, TEST_DIRECTORY / "run_page.py", page, tmp_path / "cwd"]
    process = subprocess.run(
        command, cwd=tmp_path / "work", env=environment, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-3000:]


@parametrize_pages(PAGES)
def test_links_resolve(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_navigation_lists_every_page():
    listed_pages = re.findall(r'"([\w-]+\.md)"', (ROOT / "zensical.toml").read_text())
    assert sorted(listed_pages) == sorted(page.name for page in (ROOT / "docs").glob("*.md"))


def test_the_api_reference_lists_every_public_name():
    names = re.findall(r"^::: voirdire\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(names) == sorted([*voirdire.__all__, "testing"])


@pytest.mark.parametrize("name", BUILDERS)
def test_generated_reference_is_current(name):
    actual = (ROOT / "docs" / name).read_text(encoding="utf-8")
    assert actual == BUILDERS[name](), "Run: python tests/docs/reference.py"
