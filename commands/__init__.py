"""The click commands. Each defers its slow imports until it runs."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from ..errors import UserError, format_error, sanitize_line

# Command name -> the module that defines it, in the order of a typical session.
COMMANDS = {
    "prepare": "prepare",
    "launch": "launch",
    "train": "launch",
    "status": "control",
    "scale": "control",
    "stop": "control",
    "evaluate": "evaluate",
    "score": "score",
    "caption": "caption",
    "export": "caption",
    "report": "report",
    "bench": "bench",
}


class ExpandedPath(click.Path):
    """A `click.Path` that expands `~`, which shells do not do in `--run=~/runs/first` or inside quotes."""

    def __init__(self, original: click.Path) -> None:
        vars(self).update(vars(original))

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)  # noqa: PTH111 (`~name.jpg` must not raise)


@contextmanager
def _sanitize_errors() -> Iterator[None]:
    try:
        yield
    except (BrokenPipeError, click.exceptions.NoArgsIsHelpError):
        raise
    except click.ClickException as error:
        vars(error)["message"] = sanitize_line(error.message)
        raise
    except (UserError, OSError) as error:
        raise click.ClickException(format_error(error)) from error


class LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        members = vars(importlib.import_module(f".{COMMANDS[cmd_name]}", __name__)).values()
        command = next(member for member in members if isinstance(member, click.Command) and member.name == cmd_name)
        for parameter in command.params:
            if type(parameter.type) is click.Path:
                parameter.type = ExpandedPath(parameter.type)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _sanitize_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _sanitize_errors():
            return super().invoke(ctx)


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
def cli() -> None:
    """Train image captioners with reinforcement and adversarial learning."""
