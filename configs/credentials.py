"""Removes credentials from this process's command line, which every user of the machine can read."""

import json
import os
import re
import sys

ARGUMENTS_VARIABLE = "DUELCAP_ARGUMENTS"
REDIS_CREDENTIALS = re.compile(r"((?:--set=)?\s*redis\s*=).*(?:@|password=).*", re.DOTALL)


def hide_command_line_credentials() -> None:
    """Re-execute the program without the URL of a `--set redis=URL` that has a password; `sys.argv` keeps it.

    Call it before anything that must happen only once. The arguments pass through the environment, which only the
    owner can read, and are removed from it before any child process starts.
    """
    if arguments := os.environ.pop(ARGUMENTS_VARIABLE, None):
        sys.argv[1:] = json.loads(arguments)
    elif any(map(REDIS_CREDENTIALS.fullmatch, sys.argv[1:])):
        redacted = [
            f"{match[1]}***" if (match := REDIS_CREDENTIALS.fullmatch(item)) else item for item in sys.orig_argv
        ]
        environment = os.environ | {ARGUMENTS_VARIABLE: json.dumps(sys.argv[1:])}
        os.execve(sys.executable, [sys.executable, *redacted[1:]], environment)
