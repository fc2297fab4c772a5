"""Finds the OpenMP runtime and the allocators that can be preloaded."""

import os
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Library:
    stems: tuple[str, ...]
    installer: str
    package: str

    @property
    def install(self) -> str:
        return f"{self.installer} install {self.package}"


LIBRARIES = {
    "iomp": Library(("libiomp5",), "pip", "intel-openmp"),
    "jemalloc": Library(("libjemalloc",), "apt", "libjemalloc2"),
    "tcmalloc": Library(("libtcmalloc_minimal", "libtcmalloc"), "apt", "libtcmalloc-minimal4"),
    # The library's own package has its version in its name, which differs between Debian's releases.
    "mimalloc": Library(("libmimalloc",), "apt", "libmimalloc-dev"),
}


def kind_of(path: str) -> str | None:
    name = os.path.basename(path)
    return next((kind for kind, library in LIBRARIES.items() if name.startswith(library.stems)), None)


def prefix_of(program: str) -> Path:
    """The environment that a program belongs to. Links are not followed: a venv's python is one."""
    return Path(shutil.which(program) or program).absolute().parent.parent


def find_libraries(*prefixes: Path) -> dict[str, str]:
    """Kind to path, looking in the given environments before the system's folders."""
    environments = [*prefixes, Path(sys.prefix), *map(Path, filter(None, [os.environ.get("CONDA_PREFIX")]))]
    system = [f"/usr/lib/{os.uname().machine}-linux-gnu", "/usr/local/lib", "/usr/lib64", "/usr/lib"]
    folders = [prefix / "lib" for prefix in environments]
    folders += [Path(folder) for folder in [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), *system] if folder]
    found = {kind: _first_loadable(folders, library) for kind, library in LIBRARIES.items()}
    return {kind: path for kind, path in found.items() if path}


def _first_loadable(folders: Iterable[Path], library: Library) -> str | None:
    # Debian ships only versioned names, such as libjemalloc.so.2.
    paths = (path for folder in folders for stem in library.stems for path in sorted(folder.glob(f"{stem}.so*")))
    ours = _elf_target(Path(sys.executable))
    return next((str(path.absolute()) for path in paths if _elf_target(path) == ours), None)


def _elf_target(path: Path) -> bytes:
    """Magic, word size, byte order and machine."""
    try:
        with path.open("rb") as file:
            header = file.read(20)
    except OSError:
        return b""
    return header[:6] + header[18:]
