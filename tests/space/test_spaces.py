from dataclasses import replace
from pathlib import Path

import pytest

from tests.helpers import write
from tests.machines import EVERYTHING, amx_xeon, machine
from tuner._core.errors import InputError
from tuner._space.layout import place
from tuner._space.narrow import narrow, recipe
from tuner._space.placeholders import check_filled, fill
from tuner._space.plan import shared_environment, variables_of
from tuner._space.setting import Context
from tuner._space.spec import built_in_space, read_space, with_overrides

pytestmark = pytest.mark.quick

CLEAN = """extends = "infer"
[settings]
dtype = ["fp32", "bf16"]
isa = "AVX512_CORE_AMX"
omp_proc_bind = ["true", "false"]
[env]
OMP_SCHEDULE = ["static", "dynamic,8"]
"""


def read(text):
    Path("my space.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_space(Path("my space.toml"))


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        f"# r\u00e9glages\n{CLEAN}".encode("cp1252"),
        CLEAN.replace("[settings]", "[Settings]").replace("dtype", "DType").replace('"infer"', '"Infer"'),
        CLEAN.replace("AVX512_CORE_AMX", "avx512_core_amx").replace("bf16", "bfloat16").replace("fp32", "Float32"),
        CLEAN.replace('omp_proc_bind = ["true", "false"]', "OMP_PROC_BIND = [true, false]"),
        CLEAN.replace("OMP_SCHEDULE", "omp_schedule"),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(saved):
    assert read(saved) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[setings]\n", "Did you mean 'settings'"),
        ("[settings]\nalocator = 'system'", "Did you mean 'allocator'"),
        ("[settings]\ndtype = ['bf61']", "dtype: unknown value 'bf61'"),
        ("[settings]\nthreads_per_instance = [0]", "at least 1"),
        ("[env]\nA = []", "A: it has 0 values"),
        ("[env]\nA = [[1]]", "not a string, number or boolean"),
        (f"[env]\nA = {list(range(1001))}", "give 1 to 1000"),
        ("[env]\nKMP_DUPLICATE_LIB_OK = true", "never set"),
        ("[env]\nONEDNN_MAX_CPU_ISA = 'AVX51'", "unknown value"),
        ("[args]\nchunk = 1\n[baseline]\nchnk = 1", "Did you mean 'chunk'"),
        ("[env]\nA = ", "not valid TOML"),
        ("extends = 'my space.toml'", "extends itself"),
        ("", "lists nothing"),
        ("format = 2", "later release of torch-cpu-tune"),
        ("#" * 300_000, "limit of 256 KB"),
        ("[env]\nA = 'caf\u00e9'".encode("cp1252"), "the value of A is not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_what_cannot_work_is_left_out_with_a_reason():
    software = replace(EVERYTHING, libraries={}, ipex_problem="no IPEX")
    space = narrow(built_in_space("infer"), Context(machine([[8]]), software), {})
    reasons = {(out.name, value): out.reason for out in space.left_out for value in out.values}
    assert space.axes["dtype"].values == ("fp32",)
    assert "no bf16 kernels" in reasons["dtype", "bf16"]
    assert "apt install libjemalloc2" in reasons["allocator", "jemalloc"]
    assert reasons["backend", "ipex"] == "no IPEX"


def test_a_slow_dtype_can_be_forced_but_a_missing_isa_cannot():
    context, infer = Context(machine([[8]]), EVERYTHING), built_in_space("infer")
    assert narrow(with_overrides(infer, ["dtype=bf16"]), context, {}).axes["dtype"].values == ("bf16",)
    with pytest.raises(InputError, match="this CPU lacks it"):
        narrow(with_overrides(infer, ["isa=AVX512_CORE_AMX"]), context, {})


def test_an_amx_machine_gets_its_levels_and_dtypes_but_not_their_clashes():
    space = narrow(built_in_space("train"), Context(amx_xeon(), EVERYTHING, training=True, batch_size=224), {})
    assert {"AVX512_CORE_VNNI", "AVX512_CORE_BF16", "AVX512_CORE_AMX"} < set(space.axes["isa"].values)
    assert space.axes["dtype"].values == ("fp32", "bf16", "fp16")
    assert space.try_resolve({"dtype": "bf16", "isa": "AVX2"}) is None
    assert space.plan(space.resolve({"instances_per_socket": 1})).data_parallel


def test_each_openmp_runtime_gets_only_its_own_variables():
    space = narrow(built_in_space("infer"), Context(machine([[8]]), EVERYTHING), {})
    both = {"omp_proc_bind": "close", "kmp_blocktime": 0}
    assert space.plan(space.resolve(both)).env == {"OMP_PROC_BIND": "close"}
    assert space.plan(space.resolve(both | {"openmp": "intel"})).env == {"KMP_BLOCKTIME": "0"}
    assert space.plan(recipe(space)).env["KMP_AFFINITY"] == "granularity=fine,compact,1,0"


def test_only_the_baseline_inherits_tuning_variables():
    inherited = {"MKL_NUM_THREADS": "1", "LD_PRELOAD": "/lib/libjemalloc.so.2:/lib/libneeded.so", "HOME": "/home"}
    space = narrow(built_in_space("infer"), Context(machine([[8]]), EVERYTHING), inherited)
    assert shared_environment(space.baseline_plan, inherited) == inherited
    assert shared_environment(space.plan(space.start), inherited) == {
        "LD_PRELOAD": "/lib/libneeded.so",
        "HOME": "/home",
    }


def test_a_library_in_a_folder_with_a_space_is_found_by_name():
    space = narrow(built_in_space("infer"), Context(machine([[8]]), EVERYTHING), {})
    variables = variables_of(space.plan(space.resolve({"openmp": "intel"})), {"iomp": "/my env/lib/libiomp5.so"})
    assert variables == {"LD_PRELOAD": "libiomp5.so", "LD_LIBRARY_PATH": "/my env/lib"}


def test_braces_that_name_no_setting_are_left_alone():
    command = ['{"a": {"b": 1}}', "--n={chunk}", "{}", "${chunk}", "print(f'{x}')", "{{print}}"]
    check_filled(command, ["chunk"], ["dtype"], "")
    assert fill(command, {"chunk": "a b;c"}) == [command[0], "--n=a b;c", *command[2:5], "{print}"]


@pytest.mark.parametrize("argument", ["{size}", "--size={size}", "x{chunks}", "-d{dtype}"])
def test_an_unfilled_placeholder_is_an_error(argument):
    with pytest.raises(InputError, match="nothing fills"):
        check_filled([argument], ["chunk"], ["dtype"], "")


def test_an_argument_that_no_command_takes_is_an_error():
    spec = read_space(Path(write("s.toml", "[args]\nchunk = [1, 2]")))
    with pytest.raises(InputError, match="would change nothing"):
        narrow(spec, Context(machine([[2]]), EVERYTHING, ("prog",)), {})


def test_one_measured_instance_stays_one_on_a_host_with_two_sockets():
    space = narrow(built_in_space("infer"), Context(machine([[8]]), EVERYTHING), {})
    (only,) = place(space.plan(space.resolve({"pinned": True, "threads_per_instance": 4})).layout, machine([[8], [8]]))
    assert len(only.cpus) == 4


def test_unset_is_refused_where_the_variable_would_still_be_inherited():
    with pytest.raises(InputError, match="unset POOL"):
        narrow(read("[env]\nPOOL = ['unset', 2]"), Context(machine([[2]]), EVERYTHING, ("prog",)), {"POOL": "8"})


def test_compile_is_searched_by_default_and_left_out_with_the_reason_without_a_compiler():
    def training(software):
        return narrow(built_in_space("train"), Context(machine([[8]]), software, training=True), {})

    assert training(EVERYTHING).axes["backend"].values == ("eager", "ipex", "compile")
    assert training(EVERYTHING).axes["fused_optimizer"].values == (False, True)
    left_out = training(replace(EVERYTHING, has_compiler=False)).left_out
    assert "Left out backend=compile: it needs a C++ compiler (apt install g++)." in map(str, left_out)
