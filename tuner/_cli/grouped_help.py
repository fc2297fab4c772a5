"""Shows a command's options in groups, by the kind of work that they are for."""

import click

_ANY_WORK = "Any work"
_GROUPS = {
    "The study": (
        *("trials", "timeout", "study", "storage", "seed", "sampler", "scheduler", "mlflow", "dry_run", "sysroot"),
        "pairs",
    ),
    "A built-in model or a factory": ("target", "workload", "data", "python"),
    "Text generation (--target generate)": ("prompts", "prompt_tokens", "new_tokens", "max_first_token"),
    "Your script": ("steps", "count_by", "samples_per_step", "data_parallel"),
    "Your server": ("serve", "requests", "header"),
    "Any command": ("metric", "maximize", "decimal_mark"),
    "What your code may touch": ("in_place", "allow_network"),
}


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {option.name: row for option in self.get_params(ctx) if (row := option.get_help_record(ctx))}
        groups = {title: [rows.pop(name) for name in names if name in rows] for title, names in _GROUPS.items()}
        for title, own in (groups | {_ANY_WORK: list(rows.values())}).items():
            if own:
                with formatter.section(title):
                    formatter.write_dl(own)
