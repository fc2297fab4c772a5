"""Run by `sitecustomize`. It starts the hook when torch is imported.

It imports nothing of tune's before that, since it runs in every Python program that inherits the variables.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
# The folder that holds the package. In a deployment that is the archive, with this file at its top.
_ROOT = _HERE if os.path.isfile(_HERE) else os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
# A later `from package import module` would look for the top package, so this one is imported beforehand.
_IMPORTED_LATE = "tuner._runtime.backends.support.cache"
# The program may change the variable before it imports torch.
THREADS_AT_START = os.environ.get("OMP_NUM_THREADS", "")
_PRELOADED = ("libjemalloc", "libtcmalloc", "libmimalloc", "libiomp5")


def _import_and_start(hook: str) -> None:
    """The program may have a module of its own called tuner. Ours then gives that name up again."""
    own = sys.modules.pop("tuner", None)
    is_taken = importlib.util.find_spec("tuner") is not None
    try:
        spec = importlib.machinery.PathFinder.find_spec("tuner", [_ROOT])
        assert spec is not None and spec.loader is not None
        if sys.version_info < (3, 10) and not hasattr(spec.loader, "exec_module"):
            # A zip's loader has only this there.
            spec.loader.load_module("tuner")
        else:
            package = sys.modules["tuner"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(package)
        importlib.import_module(_IMPORTED_LATE)
        importlib.import_module(hook).start()
    finally:
        if own:
            sys.modules["tuner"] = own
        elif is_taken:
            sys.modules.pop("tuner", None)


def _expect_apply() -> None:
    module: Any = sys.modules["torch"].nn.Module
    call = module.__call__

    def first_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if module.__call__ is first_call and next(self.parameters(), None) is not None:
            module.__call__ = call
            if "tuner" not in sys.modules:
                print("tune: the model runs unchanged, since the program never calls tuner.apply.", file=sys.stderr)
        return call(self, *args, **kwargs)

    module.__call__ = first_call


def _start_hook(hook: str | None) -> None:
    try:
        if hook:
            _import_and_start(hook)
        else:
            _expect_apply()
    # Nothing that goes wrong here is a reason to stop the program.
    except Exception as error:
        print(f"tune: the program runs unchanged: {error}.", file=sys.stderr)


class _TuneTorchWatcher:
    """Waits for the program to import torch itself, so that what it sets before that still counts."""

    def __init__(self, hook: str | None) -> None:
        self._hook, self._searching = hook, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_hook(module: Any) -> None:
                load(module)
                sys.meta_path.remove(self)
                _start_hook(self._hook)

            spec.loader.exec_module = load_and_hook  # type: ignore[method-assign]
        return spec


def _keep_preloads_to_ourselves() -> None:
    """Other programs may abort beside our allocator. The program's own ranks and workers still get it."""
    whole = os.environ["LD_PRELOAD"]
    entries = whole.replace(":", " ").split()
    others = ":".join(entry for entry in entries if not os.path.basename(entry).startswith(_PRELOADED))
    if others == ":".join(entries):
        return
    import multiprocessing.util
    import subprocess

    def preload(libraries: str) -> None:
        os.environ.pop("LD_PRELOAD", None)
        os.environ.update({"LD_PRELOAD": libraries} if libraries else {})

    def passing_on(start: Any) -> Any:
        def start_with_preloads(*args: Any) -> Any:
            preload(whole)
            try:
                return start(*args)
            finally:
                preload(others)

        return start_with_preloads

    start_process = subprocess.Popen.__init__

    def start_ranks_with_preloads(self: Any, *args: Any, **kwargs: Any) -> None:
        env = kwargs.get("env") or {}
        if env.get("LOCAL_RANK") not in (None, os.environ.get("LOCAL_RANK")):
            kwargs["env"] = {**env, "LD_PRELOAD": whole}
        start_process(self, *args, **kwargs)

    preload(others)
    subprocess.Popen.__init__ = start_ranks_with_preloads  # type: ignore[method-assign]
    multiprocessing.util.spawnv_passfds = passing_on(multiprocessing.util.spawnv_passfds)
    os.execv = passing_on(os.execv)


def start(sitecustomize: str, hook: str, *, always: bool = False) -> None:
    """`sitecustomize` is the caller's file. The module `hook` is started if TUNE_HOOK is set, or `always`."""
    if os.environ.get("TUNE_SHARE_PORT") == "true" and os.environ.get("TUNE_LAUNCH"):
        importlib.import_module("tune_shared_ports").install(os.environ["TUNE_LAUNCH"])
    ours = _HERE, os.path.dirname(os.path.abspath(sitecustomize))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) not in ours]
    is_on = always or os.environ.get("TUNE_HOOK")
    is_watched = any(type(finder).__name__ == _TuneTorchWatcher.__name__ for finder in sys.meta_path)
    if not is_watched and (is_on or os.environ.get("TUNE_EXPECTS_APPLY")):
        sys.meta_path.insert(0, _TuneTorchWatcher(hook if is_on else None))
    if os.environ.get("TUNE_HOOK") and os.environ.get("LD_PRELOAD"):
        _keep_preloads_to_ourselves()

    # The interpreter may have a sitecustomize of its own, which this one hides.
    this_module = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)
