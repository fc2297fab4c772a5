"""What is measured, and for which objective."""

from dataclasses import dataclass, field, replace

from tuner._core.secrets import masked_command, secrets_in


@dataclass(frozen=True)
class Job:
    """Stored in studies and env files, so it is flat data. Its `Scenario` gives it meaning."""

    # One of the `modes` of a scenario.
    mode: str
    python: str
    folder: str
    target: str | None = None
    # A built-in's module or "factory"; its model or function; and a factory's file with its text.
    kind: str = ""
    name: str = ""
    file: str | None = None
    source: str | None = None
    data: str | None = None
    command: tuple[str, ...] = ()
    metric: str | None = None
    maximize: bool = False
    decimal_mark: str | None = None
    objective: str = "throughput"
    tolerance: float | None = None
    # The seconds that its work takes in production today. Without them, it is taken to be long.
    job_length: float | None = None
    data_parallel: bool = False
    one_at_a_time: bool = False
    in_place: bool = False
    allow_network: bool = False
    count_by: str | None = None
    # A number, or a placeholder that stands for one.
    samples_per_step: str | None = None
    trial_timeout: float | None = None
    # There is a limit on memory, so a short burst must not be missed.
    watches_memory: bool = False
    # The user's tuning variables, and those that the space lists: the baseline has them on every host.
    inherited: dict[str, str] = field(default_factory=dict)
    # A server's URL, its file of requests, and the "Name: value" lines that go with each request.
    serve: str | None = None
    requests: str | None = None
    headers: tuple[str, ...] = field(default=(), repr=False)
    # For generation: a file of prompts or the length of made-up ones, and the length of the output.
    prompts: str | None = None
    prompt_tokens: int | None = None
    new_tokens: int | None = None

    def for_storing(self) -> "Job":
        """Without the factory's text and without secrets. Of the headers only the names are left."""
        return replace(
            self,
            source=None,
            command=masked_command(self.command),
            serve=self.serve and masked_command([self.serve])[0],
            headers=tuple(line.partition(":")[0].strip() for line in self.headers),
        )

    def secrets(self) -> set[str]:
        """A server may print a header's value with or without a word such as Bearer before it."""
        values = [line.partition(":")[2].strip() for line in self.headers]
        values += [value.rpartition(" ")[2] for value in values]
        return secrets_in(self.command) | secrets_in([self.serve or ""]) | set(filter(None, values))
