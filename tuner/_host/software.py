"""What the interpreter that runs the trials can do."""

import contextlib
import json
import os
import shutil
import subprocess
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner._core.errors import InputError
from tuner._host.libraries import find_libraries, prefix_of
from tuner._runtime.base.folders import cache_folder
from tuner._worker.bootstrap import module_command

# Importing torch from a cold network file system can take minutes.
_PROBE_SECONDS = 600


@dataclass(frozen=True)
class Software:
    python: str
    versions: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)
    # The reduced dtypes that oneDNN can run, or None where torch was not asked.
    dtypes: tuple[str, ...] | None = None
    vision_models: tuple[str, ...] = ()
    ipex_problem: str | None = None
    has_compiler: bool = True
    # The CPU's flags that torch knows of, and /proc/cpuinfo does not.
    unlisted_flags: tuple[str, ...] = ()

    def identity(self) -> dict[str, str]:
        return {name: self.versions.get(name, "not installed") for name in ("torch", "ipex")}

    def describe(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.versions.items())


def probe(python: str, *, import_torch: bool, environment: dict[str, str]) -> Software:
    path = shutil.which(python)
    if path is None:
        raise InputError(f"{python} is not a program that can be run.\n--python takes the path of an interpreter.")
    path = os.path.abspath(path)
    installed = _ask(path, "installed", environment)
    facts: dict[str, Any] = {}
    if import_torch:
        if "torch" not in installed["versions"]:
            raise InputError(f"{path} has no torch.\nInstall it there, or name another interpreter with --python.")
        facts = _cached_torch_facts(path, installed, environment)
    ipex_problem = None
    if "ipex" not in installed["versions"]:
        ipex_problem = "IPEX is not installed (the [ipex] extra, which pins torch 2.8)"
    elif import_torch and not facts.get("ipex"):
        ipex_problem = f"IPEX does not import beside torch {installed['versions']['torch']}"
    return Software(
        python=path,
        versions=installed["versions"],
        libraries=find_libraries(Path(installed["prefix"]), prefix_of(path)),
        dtypes=tuple(facts["dtypes"]) if import_torch else None,
        vision_models=tuple(facts.get("vision_models", ())),
        ipex_problem=ipex_problem,
        has_compiler=shutil.which(os.environ.get("CXX", "g++")) is not None,
        unlisted_flags=tuple(facts.get("unlisted_flags", ())),
    )


def _cached_torch_facts(python: str, installed: dict[str, Any], environment: dict[str, str]) -> dict[str, Any]:
    """Importing torch and IPEX takes many seconds. `installed` changes with the packages and the CPU."""
    import joblib

    with contextlib.suppress(OSError), warnings.catch_warnings(action="ignore"):
        cached = joblib.Memory(cache_folder(), verbose=0).cache(_torch_facts, ignore=["environment"])
        return dict(cached(python, installed, environment))
    return _torch_facts(python, installed, environment)


def _torch_facts(python: str, cache_key: object, environment: dict[str, str]) -> dict[str, Any]:
    return _ask(python, "torch", environment)


def _ask(python: str, question: str, environment: dict[str, str]) -> dict[str, Any]:
    command = [*module_command(python, "tuner._worker.probe"), question]
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"{python} could not be asked what it has installed: {type(error).__name__}.") from error
    answers = [line[6:] for line in done.stdout.splitlines() if line.startswith(b"facts ")]
    if not answers:
        last_words = done.stderr.decode(errors="replace").strip().splitlines()[-1:] or ["it gave no answer"]
        raise InputError(f"{python} cannot run trials: {last_words[0]}\nName a working interpreter with --python.")
    return dict(json.loads(answers[-1]))
