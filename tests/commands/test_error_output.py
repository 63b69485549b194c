"""Sanitization of untrusted names and secrets in command output, and the resolution of commands and paths."""

import pickle
import random
import sys
from types import SimpleNamespace

import click
import pytest
from click.testing import CliRunner

from duelcap import commands
from duelcap.commands import cli
from duelcap.errors import UserError, format_error, sanitize_line
from duelcap.monitor.terminal import log_message

RAW_NAME, ESCAPED_NAME = "a\x1b]0;title\x07\nFinished\u202e", r"a\x1b]0;title\x07\nFinished\u202e"


@pytest.fixture
def register_command(monkeypatch):
    def register_command(command):
        monkeypatch.setitem(commands.COMMANDS, command.name, "example")
        monkeypatch.setitem(sys.modules, "duelcap.commands.example", SimpleNamespace(any_name=command, __spec__=None))

    return register_command


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at redis://:sesame@host:1/0.", "at redis://:***@host:1/0."),
        ("rediss://user:s@e/s#a:me@host and a@b", "rediss://user:***@host and a@b"),
        ("redis://:open sesame@host", "redis://:***@host"),
        ("redis://:123\n456@host", "redis://:***@host"),
        ("https://sesame@host/path", "https://***@host/path"),
        ("unix:///redis.sock?db=1&password=sesame&a=b", "unix:///redis.sock?db=1&password=***&a=b"),
        ("http://host:8265 as user@host", "http://host:8265 as user@host"),
        ("use redis://:PASSWORD@HOST:6379/0", "use redis://:PASSWORD@HOST:6379/0"),
        ("photos/猫@2x.png می\u200cرود", "photos/猫@2x.png می\u200cرود"),
    ],
)
def test_sanitize_line_redacts_only_credentials(text, expected):
    assert sanitize_line(text) == expected


def test_sanitize_line_output_is_printable_fixed_point():
    generator = random.Random(0)
    fragments = ["redis://", ":", "@", "/", " ", "a", "1", "\n", "\r", "\x1b", "\x9b", "\u2028", "\udc80", "?password="]
    for _ in range(500):
        line = sanitize_line("".join(generator.choices(fragments, k=8)))
        assert line.isprintable() and sanitize_line(line) == line


def test_message_has_one_line_per_argument(capsys):
    lines = (f"Cannot read {RAW_NAME}", "  redis://:sesame@host")
    expected = f"Cannot read {ESCAPED_NAME}\n  redis://:***@host"
    log_message(*lines)
    assert capsys.readouterr().err == f"{expected}\n"
    assert format_error(pickle.loads(pickle.dumps(UserError(*lines)))) == expected  # as Ray transfers it


@pytest.mark.parametrize("error_type", [UserError, OSError, click.UsageError, click.BadParameter, click.ClickException])
def test_cli_sanitizes_every_error_type(register_command, error_type):
    @click.command("fail")
    def raise_error():
        raise error_type(f"{RAW_NAME} redis://:sesame@host")

    register_command(raise_error)
    result = CliRunner().invoke(cli, ["fail"], color=True)
    assert result.exit_code and result.stderr.endswith(f"{ESCAPED_NAME} redis://:***@host\n")


@pytest.mark.parametrize("arguments", [["{}"], ["--{}"], ["launch", "{}"], ["launch", "--cluster={}"], ["stop", "{}"]])
@pytest.mark.parametrize("text", [RAW_NAME, "redis://:sesame@host"])
def test_cli_sanitizes_echoed_arguments(arguments, text):
    if arguments[0] == "stop" and "sesame" in text:
        text = "unix?password=sesame"  # pathlib would collapse the slashes of a URL
    result = CliRunner().invoke(cli, [argument.format(text) for argument in arguments], color=True)
    assert result.exit_code and "sesame" not in result.stderr
    assert all(line.isprintable() and not line.startswith("Finished") for line in result.stderr.split("\n"))


def test_cli_without_arguments_prints_multiline_help():
    assert "\nCommands:\n" in CliRunner().invoke(cli, []).output


def test_path_parameters_expand_home_directory(register_command, tmp_path, monkeypatch):
    @click.command("show")
    @click.option("--input", "existing", type=click.Path(exists=True))
    @click.argument("paths", nargs=-1, type=click.Path())
    def print_paths(existing, paths):
        click.echo(" ".join([existing, *paths]))

    register_command(print_paths)
    monkeypatch.setenv("HOME", str(tmp_path))
    result = CliRunner().invoke(cli, ["show", "--input=~", "~/a", "~no-such-user.jpg"])
    assert result.stdout.split() == [str(tmp_path), f"{tmp_path}/a", "~no-such-user.jpg"]
