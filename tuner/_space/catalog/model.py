"""What is done to the model, and what it is fed."""

from collections.abc import Callable

from tuner._host.isa import lacks_bf16, runs_dtype
from tuner._runtime.backends import BACKENDS
from tuner._runtime.backends.interface import DTYPES, Backend
from tuner._space.placeholders import placeholders_in
from tuner._space.proof import Proof
from tuner._space.setting import Context, Setting, differs, when
from tuner._space.values import Settings, Value, count, one_of, switch
from tuner._worker.facts import ModelSurvey

_APPLY = "tuner.apply"
_NOT_OURS = "without --steps, nothing applies it to the command's model"
_NO_CACHE = "its graphs cannot hold the cache of keys and values"
# A graph of free sizes takes no fewer.
_ROWS_A_STREAM = 2
_NEVER_APPLIED = "a model that was never changed"


def _out_of_reach(name: str, context: Context) -> str | None:
    reachable = not context.command or context.hooked or name in placeholders_in(context.command)
    return when(not reachable, f"nothing would apply it: put {{{name}}} in the command, or use --steps")


def _not_ours(value: Value, context: Context) -> str | None:
    return when(context.command and not context.hooked, _NOT_OURS)


def _no_model(survey: ModelSurvey) -> str | None:
    return survey.unknown_torch or when(not survey.can_guard, "the program calls no model that tune can change")


def _dtype_pointless(value: Value, survey: ModelSurvey) -> str | None:
    return _no_model(survey) or when(survey.autocasts, "the program chooses its own precision, with autocast")


def _cannot_generate(value: Value) -> bool:
    return BACKENDS[str(value)].captures and not BACKENDS[str(value)].decodes


def _backend_pointless(value: Value, survey: ModelSurvey) -> str | None:
    if BACKENDS[str(value)].follows_autocast:
        return _no_model(survey)
    if BACKENDS[str(value)].trains and survey.is_frozen is False:
        few = when(not survey.is_mostly_linear, "in training it changes only linear layers, and the model has few")
        return _dtype_pointless(value, survey) or few
    if BACKENDS[str(value)].is_outclassed:
        return "other backends were faster on every model that was measured; name it to try it"
    if survey.generates and _cannot_generate(value):
        return _NO_CACHE
    frozen = when(survey.is_frozen is False, "it needs inference in eval mode, under torch.no_grad()")
    return frozen or _dtype_pointless(value, survey)


def _workers_retired(context: Context) -> str | None:
    is_hooks = context.command and context.hooked and "loader_workers" not in placeholders_in(context.command)
    return when(is_hooks, "tune does not change a program's DataLoaders; put {loader_workers} in the command")


def _int8_obstacle(context: Context) -> str | None:
    if context.training:
        return "int8 is for inference"
    is_ours = "dtype" not in placeholders_in(context.command)
    problem = is_ours and _backend_obstacle("openvino", context)
    return when(problem, f"int8 needs the backend openvino, and {problem}")


def _workers_instead(value: Value, proof: Proof) -> str | None:
    started = len(proof.child_masks)
    return when(started < int(str(value)), f"{started} workers")


def _dtype_futile(value: Value, context: Context) -> str | None:
    if context.command and not context.hooked and "dtype" not in placeholders_in(context.command):
        return _NOT_OURS
    if value == "int8":
        return None
    levels, probed = context.hardware.isa_levels, context.software.dtypes
    # A token takes as long as reading the weights does, so halving them pays even without fast arithmetic.
    if value == "bf16" and context.generates and lacks_bf16(levels):
        return None
    if "ADVANCED_SIMD" in levels:
        usable = value in (probed if probed is not None else context.hardware.flags)
    else:
        usable = any(runs_dtype(level, str(value)) for level in levels) and (probed is None or value in probed)
    return when(not usable, f"oneDNN has no {value} kernels for this CPU, and the fallback is many times slower")


def _dtype_conflict(settings: Settings) -> str | None:
    dtype, isa = str(settings["dtype"]), settings.get("isa")
    if isa not in (None, "ADVANCED_SIMD") and not runs_dtype(str(isa), dtype):
        return f"oneDNN cannot run {dtype} under the cap {isa}"
    backend = backend_in(settings)
    return when(dtype not in backend.dtypes, f"backend {backend.name} runs only {', '.join(backend.dtypes)}")


def backend_in(settings: Settings) -> Backend:
    """The user's own argument may have taken the name."""
    return BACKENDS.get(str(settings.get("backend")), BACKENDS["eager"])


def model_of(settings: Settings) -> tuple[object, ...]:
    """What runs the model, and in which precision."""
    return settings.get("backend"), settings.get("dtype"), settings.get("onednn_fpmath")


def _backend_obstacle(value: Value, context: Context) -> str | None:
    backend = BACKENDS[str(value)]
    if context.training and not backend.trains:
        return "it is for inference"
    if backend.needs_ipex and context.software.ipex_problem:
        return context.software.ipex_problem
    if missing := [name for name in backend.packages if name not in context.software.versions]:
        return f"{missing[0]} is not installed (the [{backend.name}] extra)"
    return _out_of_reach("backend", context) or when(
        backend.compiles and not context.software.has_compiler, "it needs a C++ compiler (apt install g++)"
    )


def _backend_futile(value: Value, context: Context) -> str | None:
    # Only AMD's CPUs have SSE4a.
    is_mkl_slow = {"sse4a", "avx512f"} <= set(context.hardware.flags)
    if context.training and BACKENDS[str(value)].prepare_layer and not is_mkl_slow:
        return "in training it gains only on AMD's CPUs from Zen 4 on"
    needs_graph = context.generates and _cannot_generate(value)
    return _not_ours(value, context) or when(needs_graph, _NO_CACHE)


def _batch_obstacle(value: Value, context: Context) -> str | None:
    if context.command:
        return when("batch_size" not in placeholders_in(context.command), "the command has no {batch_size}")
    return when(not context.takes_batch_size, "the factory has no batch_size parameter")


def _stream_counts(context: Context) -> list[Value]:
    """One for each NUMA node, and then ever more, down to a core each."""
    hardware = context.hardware
    cores, nodes = min(hardware.budget, len(hardware.cores)), len({core.node for core in hardware.cores})
    return [*sorted(n for n in {1, nodes, cores // 16, cores // 8, cores // 4, cores // 2, cores} if 1 <= n <= cores)]


def _streams_obstacle(value: Value, context: Context) -> str | None:
    cores = len(context.hardware.cores)
    too_many = when(int(str(value)) > cores, f"only {cores} core(s) are usable")
    return _out_of_reach("streams", context) or when(context.training, "they are for inference") or too_many


def _streams_pointless(value: Value, survey: ModelSurvey) -> str | None:
    if survey.is_frozen is False or survey.generates or survey.autocasts:
        return "they need inference under torch.no_grad(), without autocast or generation"
    too_few = survey.rows is not None and survey.rows < _ROWS_A_STREAM * int(str(value))
    return _no_model(survey) or when(too_few, "the batches have too few rows")


def _streams_conflict(settings: Settings) -> str | None:
    streams, threads = int(str(settings["streams"])), settings.get("threads_per_instance")
    if streams == 1:
        return None
    if any(settings.get(name) not in (None, 1) for name in ("instances", "instances_per_socket")):
        return "streams and instances would both divide the cores"
    if any(settings.get(name) for name in ("omp_proc_bind", "omp_places", "kmp_affinity")):
        return "OpenMP's binding would put all streams on the same cores"
    return when(isinstance(threads, int) and threads < streams, "each stream needs a thread")


def _seen(name: str, otherwise: str) -> Callable[[Value, Proof], str | None]:
    return lambda value, proof: (
        when(not getattr(proof.fast_path, name), otherwise) if proof.fast_path else _NEVER_APPLIED
    )


def outside_torch(settings: Settings) -> str | None:
    backend = backend_in(settings)
    return when(backend.own_runtime, f"{backend.name} has its own kernels and threads")


SETTINGS = (
    Setting(
        "dtype",
        "The precision of the arithmetic; all but fp32 must pass the gate",
        one_of(*DTYPES, float32="fp32", bfloat16="bf16", float16="fp16", half="fp16", qint8="int8"),
        default="fp32",
        variable="TUNE_DTYPE",
        obstacle=lambda value, context: (
            _out_of_reach("dtype", context) or (_int8_obstacle(context) if value == "int8" else None)
        ),
        futile=_dtype_futile,
        pointless=_dtype_pointless,
        conflict=_dtype_conflict,
        check=lambda value, proof: differs(proof.dtype or _NEVER_APPLIED, value),
        major=True,
        needs=_APPLY,
        by_hook=True,
    ),
    Setting(
        "backend",
        "What runs the model",
        one_of(*BACKENDS, stock="eager"),
        default="eager",
        variable="TUNE_BACKEND",
        auto=lambda context: [name for name, backend in BACKENDS.items() if backend.trains or not context.training],
        obstacle=_backend_obstacle,
        futile=_backend_futile,
        pointless=_backend_pointless,
        check=lambda value, proof: differs(proof.backend or _NEVER_APPLIED, value),
        major=True,
        needs=_APPLY,
        by_hook=True,
    ),
    Setting(
        "channels_last",
        "Keep images in the memory order that convolutions prefer (NHWC)",
        switch,
        default=False,
        variable="TUNE_CHANNELS_LAST",
        obstacle=lambda value, context: _out_of_reach("channels_last", context),
        futile=lambda value, context: _not_ours(value, context) or when(not context.has_images, "there are no images"),
        moot=lambda settings: when(
            backend_in(settings).chooses_memory_format,
            "this backend chooses the memory format",
        ),
        pointless=lambda value, survey: (
            _no_model(survey) or when(not survey.has_convolutions, "the model has no convolutions")
        ),
        check=_seen("channels_last", "no convolution in that format"),
        major=True,
        needs=_APPLY,
        by_hook=True,
    ),
    Setting(
        "fused_optimizer",
        "Update the weights with one fused kernel",
        switch,
        default=False,
        variable="TUNE_FUSED_OPTIMIZER",
        obstacle=lambda value, context: (
            _out_of_reach("fused_optimizer", context)
            or when(not context.training and not context.command, "it is for training")
        ),
        futile=_not_ours,
        pointless=lambda value, survey: when(
            not survey.can_fuse_optimizer, "torch has no fused form of this optimizer"
        ),
        moot=lambda settings: when(backend_in(settings).prepare_optimizer, "this backend has its own update"),
        check=_seen("fused_optimizer", "an update that was not fused"),
        major=True,
        needs=_APPLY,
        by_hook=True,
    ),
    Setting(
        "flush_denormal",
        "Count numbers too small for a normal float as zero, in every thread",
        switch,
        default=False,
        variable="TUNE_FLUSH_DENORMAL",
        obstacle=lambda value, context: _out_of_reach("flush_denormal", context),
        futile=_not_ours,
        pointless=lambda value, survey: (
            survey.unknown_torch or when(not survey.has_denormals, "the baseline showed no denormal numbers")
        ),
        check=_seen("flush_denormal", "a thread that keeps denormals"),
        major=True,
        needs=_APPLY,
        by_hook=True,
    ),
    Setting(
        "static_cache",
        "It has no effect, and is read only so that stored files open",
        switch,
        default=False,
        variable="TUNE_STATIC_CACHE",
        check=lambda value, proof: "a cache that grows",
        retired=lambda context: "it has no effect any more; the backend openvino decodes faster",
    ),
    Setting(
        "skip_padding",
        "Leave out the padding in a batch of texts",
        switch,
        default=False,
        variable="TUNE_SKIP_PADDING",
        obstacle=lambda value, context: _out_of_reach("skip_padding", context),
        futile=_not_ours,
        pointless=lambda value, survey: (
            _no_model(survey)
            or when(not survey.can_skip_padding, "the batches have no padding, or the program gets values from there")
        ),
        check=_seen("skip_padding", "batches with their padding"),
        major=True,
        needs=_APPLY,
        by_hook=True,
    ),
    Setting(
        "streams",
        "How many groups of one call's rows run at once, each on its own cores",
        count(1),
        default=1,
        variable="TUNE_STREAMS",
        auto=_stream_counts,
        obstacle=_streams_obstacle,
        futile=_not_ours,
        pointless=_streams_pointless,
        moot=lambda settings: when(not backend_in(settings).has_streams, "this backend has no streams"),
        conflict=_streams_conflict,
        check=lambda value, proof: differs(proof.fast_path.streams if proof.fast_path else _NEVER_APPLIED, value),
        major=True,
        needs=_APPLY,
        by_hook=True,
    ),
    Setting(
        "batch_size",
        "Samples a step: global in training, for each instance in inference",
        count(1),
        variable="TUNE_BATCH_SIZE",
        obstacle=_batch_obstacle,
        major=True,
        needs="your code",
    ),
    Setting(
        "loader_workers",
        "DataLoader worker processes for each instance, with --data or as a placeholder",
        count(0),
        default=0,
        variable="TUNE_LOADER_WORKERS",
        auto=lambda context: [n for n in (0, 1, 2, 4, 8, 16) if n <= context.hardware.budget],
        obstacle=lambda value, context: when(
            not context.has_loader and "loader_workers" not in placeholders_in(context.command),
            "there is no --data",
        ),
        check=_workers_instead,
        major=True,
        needs="your code",
        retired=_workers_retired,
    ),
)
