import subprocess
import sys
from importlib.util import find_spec

import pytest


@pytest.mark.skipif(not find_spec("triton"), reason="only triton's bindings report leaks at exit")
def test_cli_exits_without_leak_report_after_importing_triton():
    program = "import triton; from duelcap.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True, check=True)
    assert result.stderr == ""
