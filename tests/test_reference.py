"""The manual's reference has every public name, setting and flag, and the site builds without a warning."""

import inspect
import re
import runpy
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from fixtures.make_release import flags

import briskrl
from briskrl import algos, cli
from briskrl.algos.fields import describe

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "docs/reference"
REMEDY = "Run `python scripts/write_reference.py`."


def section(page, heading):
    text = (FOLDER / page).read_text(encoding="utf-8")
    return text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def public_names(module):
    for name in module.__all__:
        thing = getattr(module, name)
        yield from public_names(thing) if inspect.ismodule(thing) else [f"{module.__name__}.{name}"]


def test_the_committed_pages_are_those_that_the_code_gives():
    pages = runpy.run_path(ROOT / "scripts/write_reference.py")["pages"]()
    kept = {x.relative_to(FOLDER).as_posix(): x.read_text(encoding="utf-8") for x in FOLDER.rglob("*.md")}
    stale = sorted(path for path in {*pages, *kept} if pages.get(path) != kept.get(path))
    assert not stale, f"docs/reference is out of date. {REMEDY}"


def test_every_public_name_is_listed():
    listed = re.findall(r"^\| \[`([\w.]+)", (FOLDER / "api.md").read_text(encoding="utf-8"), re.MULTILINE)
    missing = set(public_names(briskrl)) - set(listed)
    assert not missing, f"A new name of `briskrl` needs a place in API, in the script. {REMEDY}"


@pytest.mark.parametrize("algo", algos.ALGORITHMS)
def test_every_setting_is_listed_with_its_default_and_meaning(algo):
    text = section("settings.md", "Settings of every run") + section("settings.md", f"`{algo}`")
    rows = re.findall(r"^\| `(\w+)` \| `(.+?)` \| \S", text, re.MULTILINE)
    cls = algos.settings_class(algo)
    assert [field.name for field in fields(cls) if not describe(cls, field.name)["help"]] == []
    assert {name: eval(default) for name, default in rows} == {x.name: x.default for x in fields(cls)}, REMEDY


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_flag_is_listed(command):
    listed = re.findall(r"^\| `(--[\w-]+)", section("commands.md", f"`briskrl {command}`"), re.MULTILINE)
    assert listed and set(listed) == set(flags(command)), REMEDY


def test_the_site_builds_without_a_warning_and_fetches_nothing_from_elsewhere(tmp_path):
    pytest.importorskip("mkdocs")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    html = "".join(path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.html"))
    assert 'id="briskrl.losses.clipped_surrogate"' in html
    assert re.findall(r'<(?:script|link|img)[^>]* (?:src|href)="(?:https?:)?//[^"]*', html) == []
