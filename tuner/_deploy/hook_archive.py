"""The runtime as one zip file, which Python imports from directly. It lets production do without tune."""

import io
import zipfile
from pathlib import Path

from tuner._runtime import SITE_FOLDER
from tuner._storage.files import study_folder, write_atomically

_SITE = Path(SITE_FOLDER)
_RUNTIME = _SITE.parent


def archive_path(filed_as: str) -> Path:
    return study_folder(filed_as).absolute() / "hook.zip"


def archive() -> bytes:
    """The same bytes for the same source."""
    package = _RUNTIME.parent
    files = {
        path.name if path.parent == _SITE else f"tuner/{path.relative_to(package)}": path
        for path in (package / "__init__.py", *sorted(_RUNTIME.rglob("*.py")))
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as written:
        for name, path in files.items():
            written.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return content.getvalue()


def write_archive(filed_as: str) -> None:
    path, content = archive_path(filed_as), archive()
    if not path.exists() or path.read_bytes() != content:
        write_atomically(path, content)
