"""What was stored with a setting that nothing applies any more still opens and runs."""

import sys
from pathlib import Path

import pytest

from tests.helpers import tune, write
from tests.machines import EVERYTHING, amx_xeon
from tuner._space.narrow import narrow
from tuner._space.setting import Context
from tuner._space.spec import built_in_space, read_space
from tuner._storage.as_begun import as_begun

SCRIPT = Context(amx_xeon(), EVERYTHING, ("python", "a.py"), hooked=True)


def test_an_env_file_runs_and_says_what_is_not_applied():
    write("old.env", "TUNE_FORMAT=1\nTUNE_HOOK=hook.zip\nTUNE_STATIC_CACHE=true\nTUNE_LOADER_WORKERS=2")
    code = "import torch; print(iter(torch.utils.data.DataLoader([1]))._num_workers)"
    done = tune("run", "old.env", "--", sys.executable, "-c", code)
    assert done.stdout == "0\n" and done.stderr.count("the hook no longer applies") == 2


@pytest.mark.quick
def test_a_space_file_is_searched_without_them():
    text = "[settings]\nstatic_cache = true\nloader_workers = [0, 2]\nhuge_pages = [false, true]"
    space = narrow(read_space(Path(write("old.toml", text))), SCRIPT, {})
    assert list(space.axes) == ["huge_pages"] and [out.name for out in space.left_out] == [
        "static_cache",
        "loader_workers",
    ]


@pytest.mark.quick
def test_a_placeholder_has_the_workers_searched():
    context = Context(amx_xeon(), EVERYTHING, ("python", "a.py", "-j", "{loader_workers}"), hooked=True)
    space = narrow(built_in_space("script"), context, {})
    assert space.plan(space.vary(space.baseline, "loader_workers", 2)).placeholders == {"loader_workers": "2"}


@pytest.mark.quick
def test_a_resumed_study_keeps_their_choices_and_gives_them_no_trial():
    identity = {
        "baseline": "static_cache=false",
        "space static_cache": "false,true",
        "space loader_workers": "0,1,default",
    }
    space = as_begun(narrow(built_in_space("script"), SCRIPT, {}), identity)
    assert space.axes["static_cache"].values == (False, True) and set(space.axes["loader_workers"].values) == {
        None,
        0,
        1,
    }
    assert space.searched == [] and space.start == space.baseline == {"static_cache": False}
