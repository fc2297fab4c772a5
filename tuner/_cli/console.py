"""Results go to stdout, and everything else to stderr."""

import json
from collections.abc import Iterable

import click
from rich.console import Console, RenderableType
from rich.text import Text


def show(renderables: Iterable[RenderableType]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 160
    for renderable in renderables:
        # A line that is broken for us cannot be copied as a command.
        console.print(renderable, soft_wrap=isinstance(renderable, Text))


def show_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def notice(text: str) -> None:
    click.echo(text, err=True)
