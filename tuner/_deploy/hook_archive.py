"""The start-up hook as one zip file, which Python imports from directly. It lets production do without tune."""

import io
import zipfile
from pathlib import Path

from tuner._storage.files import study_folder, write_atomically
from tuner._worker.bootstrap import SITE_FOLDER

_PACKAGE = Path(SITE_FOLDER).parent.parent
_PARTS = ("_core", "_backends", "_worker")
_ONLY_FOR_TRIALS = ("workloads", "gate", "site")


def archive_path(study: str) -> Path:
    return study_folder(study).absolute() / "hook.zip"


def archive() -> bytes:
    """The same bytes for the same source."""
    sources = [path for part in _PARTS for path in sorted((_PACKAGE / part).rglob("*.py"))]
    files = {
        f"tuner/{path.relative_to(_PACKAGE)}": path for path in sources if path.parent.name not in _ONLY_FOR_TRIALS
    }
    files |= {"tuner/__init__.py": _PACKAGE / "__init__.py"}
    files |= {path.name: path for path in sorted(Path(SITE_FOLDER).glob("*.py"))}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as written:
        for name, path in files.items():
            written.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return content.getvalue()


def write_archive(study: str) -> None:
    path, content = archive_path(study), archive()
    if not path.exists() or path.read_bytes() != content:
        write_atomically(path, content)
