"""The manual's commands work, its links lead somewhere, and its table of settings is the catalog's."""

import importlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import tables
from tests.helpers import REPOSITORY, environment, tune
from tuner._cli.main import COMMANDS

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", Path(REPOSITORY, page).read_text().replace("\\\n", ""), re.DOTALL)


def typed(page):
    return [line[2:] for block in blocks(page, "console") for line in block.splitlines() if line.startswith("$ ")]


def is_a_study(words):
    return words[0] == "tune" and words[1] not in COMMANDS


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_has_its_target(page):
    for line in [*typed(page), *(line for block in blocks(page, "sh") for line in block.splitlines())]:
        if (words := shlex.split(line, comments=True))[:1] == ["tune"]:
            name, own = ("study", words[1:]) if is_a_study(words) else (words[1], words[2:])
            importlib.import_module(f"tuner._cli.{name}").command.make_context(name, own[: (*own, "--").index("--")])
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        titles = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.quick
def test_the_table_of_settings_is_the_catalogs():
    script = runpy.run_path(str(REPOSITORY / "docs/settings_table.py"))
    text = script["PAGE"].read_text()
    assert script["with_current_table"](text) == text and "| `allocator` |" in text


@pytest.fixture
def examples():
    shutil.copytree(REPOSITORY / "examples", "examples")
    # The example's own model would have to be downloaded.
    shutil.copy(REPOSITORY / "tests/fixtures/model_server.py", "examples/embed_server.py")
    os.chdir("examples")
    return {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "pages", [("programs", "deploy"), pytest.param(("servers",), marks=pytest.mark.slow)], ids="-".join
)
def test_the_walk_throughs_run(examples, pages):
    """Each study is cut to its first trial."""
    lines = [shlex.split(line) for page in pages for line in typed(f"docs/{page}.md")]
    assert any(map(is_a_study, lines))
    for words in lines:
        if is_a_study(words):
            tune(*words[1 : words.index("--")], "--trials", 1, *words[words.index("--") :], env=examples)
        else:
            subprocess.run(words, env=environment(examples), check=True, capture_output=True)


@pytest.mark.thorough
def test_the_walk_through_from_python_runs(examples):
    study, use, *_ = blocks("docs/python.md", "python")
    subprocess.run([sys.executable, "-c", re.sub(r"trials=\d+", "trials=1", study) + use], check=True)
    assert Path("studies/factory-infer/best.env").exists()


@pytest.mark.quick
def test_the_benchmarks_tables_are_the_stored_results():
    text = tables.PAGE.read_text()
    stored = {file.stem for file in tables.RESULTS.iterdir()}
    assert tables.with_current_tables(text) == text and stored == set(re.findall(r"<!-- table: (\w+)", text))
