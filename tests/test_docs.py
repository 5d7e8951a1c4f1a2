"""The manual, against the code."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests import interface, reference_page
from trainer import plan

ROOT = Path(__file__).parents[1]
PATHS = ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")
PAGES = {path: path.read_text(encoding="utf-8") for path in PATHS}
PLAN_PAGE = PAGES[ROOT / "docs/reference/plan.md"]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_manual_is_short():
    words = {path.relative_to(ROOT).as_posix(): len(text.split()) for path, text in PAGES.items()}
    assert sum(words.values()) <= 25_000
    assert words["docs/performance.md"] <= 2_000


def test_the_readmes_first_commands_are_the_tutorials():
    """test_the_tutorial runs them, so they work as pasted."""
    first = blocks(PAGES[ROOT / "README.md"], "sh")[0].splitlines()
    tutorial = "".join(blocks(PAGES[ROOT / "docs/tutorial.md"], "sh")).splitlines()
    assert [line for line in tutorial if line in first] == first


def test_every_source_file_that_the_manual_names_exists():
    named = {name for text in PAGES.values() for name in re.findall(r"`((?:autotune|profiles|trainer)/\S*)`", text)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_page_of_commands_is_the_codes():
    assert PAGES[reference_page.PAGE] == reference_page.render(), "run `make docs`"


@pytest.mark.parametrize(("title", "record"), [("Keys of a plan", plan.Plan), ("Keys of a block", plan.BlockPlan)])
def test_the_tables_of_keys_are_the_codes(title, record):
    section = PLAN_PAGE.partition(f"## {title}\n")[2].partition("\n## ")[0]
    firsts = " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", firsts)) == record.model_fields.keys()


def test_every_nested_key_is_explained_and_every_example_is_a_plan():
    records = plan.Stage, plan.Measured, plan.Predicted, plan.Verified, plan.TunedOn, plan.Goodput, plan.Outlook
    assert [key for record in records for key in record.model_fields if f"`{key}`" not in PLAN_PAGE] == []
    assert [plan.Plan(**json.loads(text)).world_size for text in blocks(PLAN_PAGE, "json")] == [5, 8, 8, 3, 4]


def test_every_command_in_the_manual_has_real_flags():
    known, seen = interface.commands(), 0
    for block in (block.replace("\\\n", "") for text in PAGES.values() for block in blocks(text, "sh")):
        for command, rest in re.findall(r"\bautotune ([a-z]+)(.*)", block):
            seen += 1
            assert {word for word in shlex.split(rest, comments=True) if word.startswith("--")} <= known[command].keys()
    assert seen > 30


def test_every_link_leads_somewhere_and_every_page_is_in_the_readme():
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", PAGES[path], re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    broken, listed = [], {ROOT / "README.md"}
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / name).resolve() if name else page
            listed |= {target} if page.name == "README.md" else set()
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    for folder in ("autotune", "benchmarks", "profiles", "trainer"):
        named = (
            name for path in (ROOT / folder).rglob("*.py") for name in re.findall(r"docs/\S+?\.md", path.read_text())
        )
        broken += [name for name in named if not (ROOT / name).exists()]
    assert broken == [] and PAGES.keys() <= listed


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    """In a clone whose installation is the one that runs the tests."""
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "Makefile").symlink_to(ROOT / "Makefile")
    script = 'make() { command make --old-file .venv/installed "$@"; }\n'
    script += "".join(blocks(PAGES[ROOT / "docs/tutorial.md"], "sh"))
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    ended = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    lines = [json.loads(line) for line in (tmp_path / "runs/first/metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], line["world_size"]) for line in lines] == [(n, 2 if n <= 30 else 1) for n in range(1, 41)]
    assert lines[0]["loss"] == pytest.approx(9.7, abs=0.3) and lines[-1]["loss"] < lines[0]["loss"] - 2
    assert (tmp_path / "runs/exported/config.json").is_file()
    assert ended.stderr.count("Resuming") == 2 and "Ranks that share each block" in ended.stdout
