"""Backend selection, outage recovery and permanent errors, against a real redis-server."""

import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from duelcap.configs.cluster import Cluster
from duelcap.errors import UserError
from duelcap.replay.queues import RedisQueue, create_redis_client
from duelcap.runtime.broker import Broker, wait_for_redis

RUN_COMMANDS = ["+ping", "+rpush", "+expire", "+lpop", "+blpop", "+del", "+scan"]


@pytest.fixture
def admin_client(redis_server):
    with create_redis_client(redis_server.url) as client:
        yield client


@pytest.fixture
def closed_port():
    """Yield a bound loopback port that refuses connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def create_user(admin_client, server, *rules):
    admin_client.execute_command("ACL", "SETUSER", "trainer", "on", ">barley", *rules)
    return f"redis://trainer:barley@127.0.0.1:{server.port}"


def start_outage(code, admin_client, server, closed_port):
    """Make the server reply with `code`, and return the command that ends the outage."""
    if code in ("READONLY", "MASTERDOWN"):
        if code == "MASTERDOWN":
            admin_client.config_set("replica-read-only", "no", "replica-serve-stale-data", "no")
        admin_client.execute_command("REPLICAOF", "127.0.0.1", closed_port)
        return "REPLICAOF NO ONE"
    if code == "BUSY":
        admin_client.config_set("lua-time-limit", 1)
        admin_client.connection_pool.get_connection().send_command("EVAL", "while true do end", 0)
        with pytest.raises(redis.ResponseError, match="BUSY"):
            wait_until(lambda: not admin_client.ping())
        return "SCRIPT KILL"
    if code == "MISCONF":
        (server.directory / "dump.rdb").mkdir()
        admin_client.config_set("save", "3600 1")
        admin_client.bgsave()
        wait_until(lambda: admin_client.info("persistence")["rdb_last_bgsave_status"] == "err")
        return "CONFIG SET stop-writes-on-bgsave-error no"
    setting = {"OOM": "maxmemory", "NOREPLICAS": "min-replicas-to-write"}[code]
    admin_client.config_set(setting, 1)
    return f"CONFIG SET {setting} 0"


@pytest.mark.parametrize("code", ["READONLY", "MASTERDOWN", "NOREPLICAS", "OOM", "MISCONF", "BUSY"])
def test_broker_logs_transient_error_once_until_recovery(code, redis_server, admin_client, closed_port, capsys, caplog):
    broker, queue = Broker(Cluster(redis=redis_server.url)), RedisQueue(redis_server.url, "queue")
    broker.poll_recovery(None)
    end_command = start_outage(code, admin_client, redis_server, closed_port)
    for _ in range(2):
        queue.put(b"dropped")
        assert not broker.poll_recovery(None) and broker.is_disconnected
    assert queue.get(0) is None
    assert capsys.readouterr().err.count(f"{redis_server.port}: {code} ") == caplog.text.count(f": {code} ") == 1
    wait_for_redis(redis_server.url, 0)  # A worker can start during the outage; a new run cannot.
    with pytest.raises(UserError, match=code):
        Broker(Cluster(redis=redis_server.url))
    admin_client.execute_command(*end_command.split())
    wait_until(lambda: broker.poll_recovery(None))
    assert not broker.is_disconnected and not broker.poll_recovery(None)
    queue.put(b"kept")
    assert queue.get(1) == b"kept"


def test_blocking_read_reconnects_after_failover(redis_server, admin_client, closed_port):
    queue = RedisQueue(redis_server.url, "queue")
    with ThreadPoolExecutor(1) as reader:
        message = reader.submit(queue.get, 20)
        wait_until(lambda: admin_client.info("clients")["blocked_clients"])
        admin_client.execute_command("REPLICAOF", "127.0.0.1", closed_port)
        connection_count = admin_client.info("stats")["total_connections_received"]
        wait_until(
            lambda: message.done() or admin_client.info("stats")["total_connections_received"] > connection_count + 1
        )
        admin_client.execute_command("REPLICAOF", "NO", "ONE")
        admin_client.rpush("queue", b"kept")
        assert message.result() == b"kept"


@pytest.mark.parametrize(
    ("rules", "cause"), [(["resetpass", ">millet"], "password"), (["resetkeys"], "NOPERM"), (["-@list"], "NOPERM")]
)
def test_revoked_access_raises_error_without_password(rules, cause, redis_server, admin_client):
    url = create_user(admin_client, redis_server, "~duelcap:*", *RUN_COMMANDS)
    broker = Broker(Cluster(redis=url))
    queue = RedisQueue(url, f"{broker.prefix}requests")
    assert admin_client.keys() == []
    queue.put(b"kept")
    assert queue.get(1) == b"kept"
    admin_client.execute_command("ACL", "SETUSER", "trainer", *rules)
    admin_client.client_kill_filter(user="trainer")
    for operation in (lambda: broker.poll_recovery(None), lambda: queue.put(b""), lambda: queue.get(1)):
        with pytest.raises(UserError, match=rf"127.0.0.1:{redis_server.port}.*{cause}") as error:
            operation()
        assert "barley" not in repr(error.value)
    broker.delete_keys()


def test_broker_rejects_incomplete_acl(redis_server, admin_client):
    for rules in (["resetkeys", "~other:*"], *([command.replace("+", "-")] for command in RUN_COMMANDS)):
        url = create_user(admin_client, redis_server, "allkeys", *RUN_COMMANDS, *rules)
        with pytest.raises(UserError, match=r"NOPERM.*~duelcap:\*"):
            Broker(Cluster(redis=url))
        assert admin_client.keys() == []


@pytest.mark.usefixtures("redis_server")  # skips the test if redis-server is not installed
@pytest.mark.parametrize(
    ("options", "suffix", "cause"),
    [
        (["--cluster-enabled", "yes", "--cluster-port", "{bus_port}"], "", "cluster mode"),
        (["--cluster-enabled", "yes", "--cluster-port", "{bus_port}"], "/1", "cluster mode"),
        (["--rename-command", "AUTH", "", "--rename-command", "HELLO", ""], "", "unknown command"),
    ],
)
def test_broker_rejects_unsupported_server(options, suffix, cause, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        port, bus_port = first.getsockname()[1], second.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--requirepass", "barley", "--save", ""]
    command += [option.format(bus_port=bus_port) for option in options]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("Ready to accept" in line for line in server.stdout)
            with pytest.raises(UserError, match=cause) as error:
                Broker(Cluster(redis=f"redis://:barley@127.0.0.1:{port}{suffix}"))
            assert "barley" not in str(error.value)
        finally:
            server.kill()


@pytest.mark.parametrize("url", ["redis://127.0.0.1:{port}/barley@127.0.0.1", "redis://127.0.0.1:{port}?barley=1"])
def test_malformed_url_error_omits_url(url, closed_port):
    with pytest.raises(UserError, match="malformed") as error:
        Broker(Cluster(redis=url.format(port=closed_port)))
    assert "barley" not in str(error.value)


def test_broker_detects_redis_restart(redis_server):
    queue, broker = RedisQueue(redis_server.url, "queue"), Broker(Cluster(redis=redis_server.url))
    broker.poll_recovery(None)
    assert not broker.poll_recovery(None)
    redis_server.kill()
    queue.put(b"lost")
    assert queue.get(0) is None
    assert not broker.poll_recovery(None) and broker.is_disconnected
    with ThreadPoolExecutor(1) as reader:
        pending_read = reader.submit(queue.get, 30)
        redis_server.start()
        queue.put(b"kept")
        assert pending_read.result() == b"kept"
    assert [broker.poll_recovery(None) for _ in range(2)] == [True, False]
    redis_server.kill()
    redis_server.start()  # a restart between two probes
    assert [broker.poll_recovery(None) for _ in range(2)] == [True, False]


def test_delete_keys_preserves_other_prefixes(redis_server):
    first_broker, second_broker = (Broker(Cluster(redis=redis_server.url)) for _ in range(2))
    for broker in (first_broker, second_broker):
        RedisQueue(broker.url, f"{broker.prefix}requests").put(b"")
    first_broker.delete_keys()
    client = create_redis_client(redis_server.url)
    assert client.keys() == [f"{second_broker.prefix}requests".encode()]
    assert client.ttl(client.keys()[0]) > 0


def test_connection_errors_omit_password(redis_server):
    with pytest.raises(UserError, match=rf"127.0.0.1:{redis_server.port}.*password") as wrong_password:
        Broker(Cluster(redis=redis_server.url.replace("sesame", "barley")))
    redis_server.kill()
    with pytest.raises(UserError, match="refused") as refused:
        Broker(Cluster(redis=redis_server.url))
    with pytest.raises(UserError, match="malformed") as malformed:
        Broker(Cluster(redis="redis://:ses/ame@127.0.0.1"))
    assert not any(word in f"{wrong_password.value}{refused.value}{malformed.value}" for word in ("ses", "barley"))


@pytest.mark.skipif(not shutil.which("redis-server"), reason="requires redis-server")
def test_auto_selects_private_redis_only_for_local_ray(monkeypatch):
    assert Broker(Cluster()).url.startswith("redis://:")
    assert Broker(Cluster(address="auto")).url is None
    monkeypatch.setenv("PATH", "")
    assert Broker(Cluster()).url is None
