"""An unedited HTTP server, loaded to find the highest rate of requests that it keeps up."""

import os
import re
from dataclasses import replace
from typing import Any

from tuner._core.errors import InputError
from tuner._core.objectives import REQUEST_RATE, Objective
from tuner._core.secrets import masked_by_name
from tuner._host.host import Host
from tuner._measure.job import Job
from tuner._measure.pairing.runner import Work
from tuner._measure.servers.address import PORT, check_url, parse_headers
from tuner._measure.servers.requests_file import read_bodies
from tuner._measure.user_program import UserProgram
from tuner._measure.work_options import ServerOptions, WorkOptions
from tuner._space.setting import Context

# As uvicorn and gunicorn name an application.
_APPLICATION = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w.]*(\(.*\))?")


class ServerScenario(UserProgram):
    modes = ("serve",)
    takes = (ServerOptions,)
    has_steps = True
    serves = True
    # The winner's rate is held.
    closing_launches = 1.5

    @classmethod
    def job_for(cls, options: WorkOptions, common: Job) -> Job | None:
        if options.serve is None:
            return None
        if not options.command:
            raise InputError("--serve needs the command that starts the server, after --.")
        options.refuse(("steps", "metric", "data_parallel"), "does not go with --serve")
        if options.objective != "throughput" or options.target == "train":
            raise InputError("a server is tuned for its rate of requests. Limit its latency with --max-p99.")
        check_url(options.serve, options.command)
        parse_headers(options.header)
        requests = os.fspath(options.requests) if options.requests else None
        read_bodies(requests)
        return replace(
            common,
            mode="serve",
            serve=options.serve,
            requests=requests and os.path.abspath(requests),
            headers=options.header,
        )

    @property
    def objective(self) -> Objective:
        return REQUEST_RATE

    @property
    def interleaves(self) -> bool:
        return PORT in str(self.job.serve) and not self.job.one_at_a_time

    def timed_by(self) -> str:
        return f"requests to {self.job.for_storing().serve}"

    def default_name(self) -> str:
        modules = self._modules()
        return f"{modules[0]}-serve" if modules else super().default_name()

    def default_space(self) -> str:
        return "server"

    def context(self, host: Host) -> Context:
        command = tuple(word.replace(PORT, "0") for word in self.job.command)
        return Context(host.hardware, host.software, command, hooked=True, serves=True)

    def source_files(self) -> list[str]:
        modules = (f"{name.replace('.', '/')}.py" for name in self._modules())
        return [*super().source_files(), *modules, *filter(None, [self.job.requests])]

    def with_command(self, command: tuple[str, ...]) -> Job:
        check_url(str(self.job.serve), command)
        return super().with_command(command)

    def work(self, host: Host, memory_room: float) -> Work[Any]:
        # It needs aiohttp and NumPy, which a mistake in the options should not have to wait for.
        from tuner._measure.servers.work import ServerWork

        return ServerWork(self, host, memory_room)

    def how_it_is_run(self) -> str:
        return "The server will be started many times and sent thousands of requests."

    def _modules(self) -> list[str]:
        return [found[1] for word in masked_by_name(self.job.command) if (found := _APPLICATION.fullmatch(word))]


SCENARIO = ServerScenario
