"""The manual's code runs, and its links lead somewhere."""

import re
import subprocess
from pathlib import Path

import pytest
from support import dtr_command, run_python

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def words(text):
    """Sizes and times differ between machines, and so may their units."""
    return re.sub(r"\d[\d.,]*( ?([KMG]i)?B\b| [mµ]?s\b)?", "#", " ".join(text.split()))


def test_the_tutorial_prints_what_it_shows(tmp_path):
    tutorial = ROOT / "docs/tutorial.md"
    (tmp_path / "tutorial.py").write_text("\n".join(blocks(tutorial, "python")))
    printed = words(run_python("tutorial.py", cwd=tmp_path).stdout)
    outputs = blocks(tutorial, "text")
    assert outputs
    for output in outputs:
        for line in output.splitlines():
            if line.endswith(":") or "allow_replay" in line or "at the peak" in line:
                assert words(line) in printed
    for session in blocks(tutorial, "console"):
        command, heading, *_, last = session.splitlines()
        arguments = [dtr_command(), *command.split()[2:]]
        done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert words(heading) in words(done.stdout)
        assert words(last) in words(done.stdout)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
