import json
import subprocess
import sys


def test_redis_password_is_absent_from_process_metadata():
    program = (
        "import json, os, sys, psutil; from duelcap.configs.credentials import hide_command_line_credentials;"
        "hide_command_line_credentials();"
        "print(json.dumps([sys.argv[1:], psutil.Process().cmdline(), dict(os.environ)]))"
    )
    arguments = ["launch", "--set", "redis=redis://:barley@127.0.0.1", "--set=redis=unix:///a?password=barley"]
    output = subprocess.check_output([sys.executable, "-c", program, *arguments])
    argv, command_line, environment = json.loads(output)
    assert argv == arguments
    assert command_line[-4:] == ["launch", "--set", "redis=***", "--set=redis=***"]
    assert not any(":barley@" in value for value in environment.values())
