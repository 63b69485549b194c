"""Selects the backend of a run's request and rollout queues, and monitors it if it is Redis."""

import secrets
import shutil
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import ray
import redis

from ..configs.cluster import Cluster
from ..errors import UserError
from ..monitor.terminal import log_message
from ..replay.queues import RedisOutageError, create_redis_client, get_address, push_message, translate_errors
from .ports import find_free_port


def wait_for_redis(url: str, timeout: float) -> None:
    """Raise ConnectionError unless the server replies within `timeout` seconds. An outage reply counts."""
    deadline = time.monotonic() + timeout
    with create_redis_client(url) as client:
        while True:
            try:
                with translate_errors(client):
                    client.ping()
                return
            except RedisOutageError as outage:
                if time.monotonic() >= deadline:
                    if outage.is_reply:
                        return
                    raise ConnectionError(f"Cannot use Redis at {get_address(client)}: {outage}.") from None
            time.sleep(0.1)


def check_server(url: str, prefix: str) -> str:
    """Run every command that a run uses on a key under `prefix`, then delete the key. Return the server's address."""
    try:
        parts = urlsplit(url)
        # An unescaped "/", "?" or "#" ends the authority early, so the address would contain part of the password.
        if parts.scheme != "unix" and "@" in parts.path + parts.query.partition("=")[0] + parts.fragment:
            raise ValueError("credentials outside the authority")
        with create_redis_client(url) as client, translate_errors(client):
            client.ping()
            # Two hash slots: every node of a cluster rejects this, including one that owns all of them.
            key, other_slot_key = f"{prefix}{{a}}", f"{prefix}{{b}}"
            client.delete(key, other_slot_key)
            try:
                push_message(client, key, b"")
                client.blpop([key], 0.01)
                client.lpop(key)
                client.scan(match=key, count=1)
            finally:
                client.delete(key)
            return get_address(client)
    except RedisOutageError as outage:
        remedy = "Use a primary that accepts writes" if outage.is_reply else "Start it"
        raise UserError(
            f"Cannot use Redis at {get_address(client)}: {outage}. {remedy}, or use `redis: auto`."
        ) from None
    except (ValueError, TypeError):
        raise UserError("The `redis` URL is malformed. Percent-encode its password, and check its options.") from None


class Broker:
    """The queue backend of one launch. `url` is None when the queues are in the coordinator's memory."""

    def __init__(self, cluster: Cluster) -> None:
        # Unique, so that runs can share a server and a resumed run reads no stale messages.
        self.prefix = f"duelcap:{secrets.token_hex(8)}:"
        self.url: str | None = None
        self.pid: int | None = None
        self._outage_cause: str | None = None
        self._server_args: tuple[str, int, str] | None = None
        if cluster.redis == "none":
            self.description = "in the memory of a Ray actor"
        elif cluster.redis != "auto":
            self.url = cluster.redis
            self.description = f"Redis at {check_server(self.url, self.prefix)}"
        elif cluster.address != "local":
            self.description = "in the memory of a Ray actor, which every node can reach"
        elif executable := shutil.which("redis-server"):
            port, password = find_free_port(), secrets.token_hex(24)
            self._server_args = (executable, port, password)
            self.url = f"redis://:{password}@127.0.0.1:{port}"
            self.description = f"a private redis-server at 127.0.0.1:{port}"
        else:
            self.description = "in the memory of a Ray actor (redis-server is not on PATH)"
        self._client = create_redis_client(self.url) if self.url else None

    @property
    def is_disconnected(self) -> bool:
        """Whether the last probe found an outage."""
        return self._outage_cause is not None

    def start_private_server(self, coordinator: Any) -> None:
        """Start the private server, if one is configured, as a child process of `coordinator`."""
        if self._server_args and self.url:
            self.pid = ray.get(coordinator.start_redis.remote(*self._server_args))
            wait_for_redis(self.url, 10)

    def poll_recovery(self, coordinator: Any) -> bool:
        """Return whether messages may have been lost since the last call and can now be resent.

        Raise `UserError` if the server rejects the probe permanently, as after a change of password or permissions.
        """
        if self._client is None:
            return False
        # A restarted server has lost this list's one element together with the queues.
        marker_key = f"{self.prefix}alive"
        try:
            with translate_errors(self._client):
                has_marker = push_message(self._client, marker_key, b"") > 1
                if has_marker:
                    self._client.blpop([marker_key], 0.01)
        except RedisOutageError as outage:
            # The text of a connection failure varies within one outage, so only a new error code is logged.
            cause = str(outage).partition(" ")[0] if outage.is_reply else "connection"
            if cause != self._outage_cause:
                action = "Restarting it" if self._server_args and not outage.is_reply else "Waiting for it to recover"
                log_message(f"Lost Redis at {get_address(self._client)}: {outage}. {action}.")
            self._outage_cause = cause
            if not outage.is_reply:
                self.start_private_server(coordinator)
            return False
        was_disconnected, self._outage_cause = self.is_disconnected, None
        if was_disconnected:
            log_message("Redis has recovered.")
        return was_disconnected or not has_marker

    def delete_keys(self) -> None:
        """Delete this launch's keys from an external server. Keys that cannot be deleted expire."""
        if self._client and not self._server_args:
            with suppress(redis.RedisError):
                for key in self._client.scan_iter(f"{self.prefix}*", count=1000):
                    self._client.delete(key)
