"""The patches of Ray, checked without starting it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from duelcap.runtime.ray_compat import isolate_dashboard_home, patch_environment


def test_head_process_does_not_import_ray_before_setting_environment():
    program = "import sys, duelcap.runtime.head_process; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_patch_environment_restores_all_variables_after_exception():
    expected = dict(os.environ)
    with pytest.raises(KeyError), patch_environment(PATH="patched", DUELCAP_TEST_ADDED="1"):
        os.environ["DUELCAP_TEST_SET_INSIDE"] = "1"
        assert os.environ["PATH"] == "patched"
        raise KeyError
    assert dict(os.environ) == expected


def test_isolate_dashboard_home_changes_home_only_for_dashboard(tmp_path, monkeypatch):
    from ray._private import services

    monkeypatch.setattr(services, "start_api_server", Path.home)
    user_home = Path.home()
    with isolate_dashboard_home(tmp_path / "home"):
        assert (services.start_api_server() / "ray_bootstrap_config.yaml").samefile(
            tmp_path / "home/ray_bootstrap_config.yaml"
        )
        assert Path.home() == user_home
    assert services.start_api_server() == user_home
