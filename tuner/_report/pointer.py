"""Puts a line over the dashboard's pages that leads to a study's note, since its own charts can contradict that."""

from collections.abc import Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

_BANNER = b"""
<a id="tune-pointer" style="position: fixed; z-index: 9999; bottom: 0; left: 0; right: 0; padding: 10px;
display: none; text-align: center; font: 15px system-ui; color: #fff; background: #1d4ed8">
The confirmed result and the speed-ups are in this study's note. The best trial here is unconfirmed.</a>
<script src="/tune-pointer.js"></script>
"""
# The dashboard allows no script within a page.
_SCRIPT = b"""
setInterval(() => {
  const pointer = document.getElementById("tune-pointer"), study = location.pathname.match(/.*\\/studies\\/\\d+/);
  pointer.style.display = study && !location.pathname.endsWith("/note") ? "block" : "none";
  if (study) pointer.href = study[0] + "/note";
}, 200)
"""


def with_pointer(dashboard: WSGIApplication) -> WSGIApplication:
    def serve(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/tune-pointer.js":
            start_response("200 OK", [("Content-Type", "text/javascript")])
            return [_SCRIPT]
        if not environ["PATH_INFO"].startswith("/dashboard"):
            return dashboard(environ, start_response)
        # The page is another than the file that these would be held against.
        environ = {name: value for name, value in environ.items() if not name.startswith("HTTP_IF_")}

        def start(status: str, headers: list[tuple[str, str]], *more: Any) -> Any:
            return start_response(status, [each for each in headers if each[0] != "Content-Length"], *more)

        return [b"".join(dashboard(environ, start)).replace(b"</body>", _BANNER + b"</body>")]

    return serve
