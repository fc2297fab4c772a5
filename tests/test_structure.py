"""What keeps the project easy to extend and to install."""

import ast
import io
import re
import shutil
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import REPOSITORY, tune_json, write
from tuner._deploy.hook_archive import archive
from tuner._space.environment import OWN_PATTERN


def imports_in(folder):
    for file in (REPOSITORY / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("folder", "not_from"), [("tuner", ("dev", "bench")), ("tests", ("bench",)), ("benchmarks", ())]
)
def test_every_imported_package_is_declared(folder, not_from):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if not name.startswith(not_from)]
    lines = [line for group in (project["dependencies"], *extras) for line in group]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    # The benchmarks' packages may not be installed, and this one is not named after its module.
    providers = {"mlperf_loadgen": ["mlcommons-loadgen"], **packages_distributions()}
    outside = {name.partition(".")[0] for name in imports_in(folder)} - {"tuner", "tests", "benchmarks"}
    for module in outside - sys.stdlib_module_names:
        assert declared & set(map(canonicalize_name, providers.get(module, [module]))), module


@pytest.mark.quick
def test_every_variable_of_ours_is_known_as_ours():
    """Any other that starts with TUNE_ is passed on to trials."""
    source = "".join(file.read_text() for file in (REPOSITORY / "tuner").rglob("*.py"))
    assert [name for name in re.findall(r'"(TUNE_[A-Z_]+)"', source) if not re.fullmatch(OWN_PATTERN, name)] == []


@pytest.mark.quick
def test_no_private_name_of_optuna_is_imported():
    assert [name for name in imports_in("tuner") if name.startswith("optuna") and "._" in name] == []


@pytest.mark.quick
def test_a_study_never_asks_what_kind_of_scenario_it_has():
    source = "".join(file.read_text() for file in (REPOSITORY / "tuner/_study").rglob("*.py"))
    assert set(re.findall(r"scenario\.(\w+)", source)) <= {"objective", "describe", "closing_launches"}


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """A copy of the package with each example of the development page added as that page says."""
    root = tmp_path_factory.mktemp("extended")
    for folder in ("tuner", "search_spaces"):
        shutil.copytree(REPOSITORY / folder, root / folder)
    page = (REPOSITORY / "docs/development.md").read_text()
    examples = re.findall(r"```python\n# (tuner/\S+)\n(.*?)```", page, re.DOTALL)
    assert len(examples) == 4
    for name, code in examples:
        file = root / name
        if file.exists():
            file.write_text(file.read_text().replace("STEP_OBJECTIVES = {\n", "STEP_OBJECTIVES = {\n" + code))
        else:
            file.write_text(code)
            listing = file.with_name("__init__.py")
            listing.write_text(listing.read_text().replace("_MODULES = (", f'_MODULES = ("{file.stem}", '))
    return {"PYTHONPATH": str(root)}


def test_a_new_setting_and_a_new_scenario_work(extended):
    write("Makefile", 'all:\n\t@echo "$$MKL_CBWR" >> seen')
    write("space.toml", "[settings]\nmkl_branch = ['default', 'avx2']")
    result = tune_json("--in-place", "--space", "space.toml", "--", "make", "all", env=extended)
    assert result["study"] == "make-all" and "AVX2" in Path("seen").read_text()


def test_a_new_backend_and_a_new_objective_work(extended):
    work = ["--target", "infer", "--workload", "mlp", "--objective", "p90", "--pairs", 3]
    compared = tune_json("compare", "new:backend=scripted", *work, env=extended)
    assert compared["unit"] == "ms p90 latency" and compared["rows"][1]["applied"]["backend"] == "scripted"


@pytest.mark.quick
def test_the_hooks_archive_is_the_runtime_and_imports_nothing_else_of_ours():
    names = zipfile.ZipFile(io.BytesIO(archive())).namelist()
    assert {name.split("/")[1] for name in names if "/" in name} == {"__init__.py", "_runtime"}
    ours = {name.split(".")[1] for name in imports_in("tuner/_runtime") if name.startswith("tuner.")}
    assert ours == {"_runtime"}
