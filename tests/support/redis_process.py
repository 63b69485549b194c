"""A password-protected redis-server on loopback. A conftest.py imports the fixtures that its tests use."""

import shutil
import subprocess

import pytest

from duelcap.runtime.broker import wait_for_redis
from duelcap.runtime.ports import find_free_port


class RedisServer:
    def __init__(self, directory):
        self.directory, self.port = directory, find_free_port()
        self.url = f"redis://:sesame@127.0.0.1:{self.port}"

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", "sesame", "--save", ""]
        self.process = subprocess.Popen(["redis-server", *options], cwd=self.directory, stdout=subprocess.DEVNULL)
        wait_for_redis(self.url, 20)

    def kill(self):
        self.process.kill()
        self.process.wait()


def run_redis_server(tmp_path_factory):
    if not shutil.which("redis-server"):
        pytest.skip("requires redis-server")
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    server.start()
    yield server
    server.kill()


redis_server = pytest.fixture(run_redis_server, name="redis_server")
shared_redis = pytest.fixture(run_redis_server, name="shared_redis", scope="module")
