"""`tune dashboard`."""

import contextlib
import socketserver
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import click

from tuner._cli import options
from tuner._core.errors import TuneError

# The dashboard has no login and can delete studies.
_LOOPBACK = "127.0.0.1"


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


@click.command()
@options.named("storage")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", default=8080, help="Default: 8080.")
def command(storage: str, port: int) -> None:
    """Serve optuna-dashboard on loopback. From another machine, use: ssh -L 8080:127.0.0.1:8080 HOST"""
    import optuna_dashboard

    from tuner._report.dashboard import AllArtifacts
    from tuner._report.pointer import with_pointer
    from tuner._storage.database import Database
    from tuner._storage.store import Store

    database = Database(storage, create=False)
    artifacts = AllArtifacts.of(database)
    # Rename would drop the records of a study in format 1.
    with contextlib.suppress(TuneError):
        Store.migrate_all(database)
    # The dashboard shows the records as they are stored.
    Store.remove_all_secrets(database)
    try:
        server = make_server(
            _LOOPBACK, port, with_pointer(optuna_dashboard.wsgi(database.storage, artifacts)), _Server, _QuietHandler
        )
    except OSError as error:
        raise TuneError(f"port {port} cannot be used: {error.strerror}.\nChoose another with --port.") from error
    click.echo(f"Showing {database.shown} at http://{_LOOPBACK}:{server.server_port}/ (Ctrl-C ends it)")
    with server, contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()
