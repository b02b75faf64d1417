"""The rules that docs/internals/design.md gives for the source."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = [path for path in (ROOT / "src").rglob("*") if path.suffix in (".h", ".cpp")]
# Each may include only itself and those after it.
LAYERS = ["api", "hooks", "overloads", "runtime", "replay", "checkpoint_tensor", "transfer"]
LAYERS += ["device", "cost", "locking", "simulator", "logger", "explanation", "engine"]


def test_includes_run_one_way():
    for path in SOURCES:
        own = LAYERS.index(path.relative_to(ROOT / "src").parts[0])
        for folder in re.findall(r'#include "(\w+)/', path.read_text()):
            assert LAYERS.index(folder) >= own, f"{path} includes {folder}"


def test_each_cited_note_exists_and_is_listed():
    design, written, cited = (ROOT / "docs/internals/design.md").read_text(), set(), set()
    for path in SOURCES:
        text = path.read_text()
        for title in re.findall(r"^// Note \[(.+)\]$", text, re.MULTILINE):
            written.add(title)
            assert f"| {title} | `{path.relative_to(ROOT / 'src')}` |" in design
        cited |= set(re.findall(r"Note \[(.+?)\]", re.sub(r"\n *//", "", text)))
    assert cited == written


def test_each_verdict_is_explained_to_users():
    source = (ROOT / "src/runtime/verdict.cpp").read_text()
    limits = (ROOT / "docs/limits.md").read_text()
    _recorded, *reasons = re.findall(r'^    \{"(.+?)",', source, re.MULTILINE)
    assert reasons
    assert [reason for reason in reasons if f"`{reason}`" not in limits] == []
