"""Queues of byte messages. They may lose or repeat one: the learner reissues and de-duplicates."""

import logging
import queue
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, cast

import redis
from redis import exceptions
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from ..errors import UserError, sanitize_line

# The error codes of a server that is temporarily unable to serve: after a failover, full, loading or busy.
TRANSIENT_CODES = ("READONLY", "UNBLOCKED", "MASTERDOWN", "NOREPLICAS", "OOM", "MISCONF", "LOADING", "BUSY", "TRYAGAIN")
# redis-py strips the error code from the messages of these exceptions.
ERROR_CODES = {
    exceptions.ReadOnlyError: "READONLY",
    exceptions.MasterDownError: "MASTERDOWN",
    exceptions.OutOfMemoryError: "OOM",
    exceptions.BusyLoadingError: "LOADING",
    exceptions.TryAgainError: "TRYAGAIN",
    exceptions.NoPermissionError: "NOPERM",
}
# A run that was killed cannot clean up, so its keys on a shared server expire.
KEY_TTL_SECONDS = 3600
# A blocking read must end well before the socket timeout, which detects an unresponsive server.
BLOCKING_READ_SECONDS = 2.0
SOCKET_TIMEOUT_SECONDS = 5.0
RETRY_INTERVAL_SECONDS = 0.1


class Queue(Protocol):
    def put(self, message: bytes) -> None: ...

    def get(self, timeout: float) -> bytes | None:
        """Remove and return the oldest message, or None after `timeout` seconds. A timeout of 0 does not block."""


class MemoryQueue:
    """A queue shared by the threads of one process."""

    def __init__(self) -> None:
        self._messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def put(self, message: bytes) -> None:
        self._messages.put(message)

    def get(self, timeout: float) -> bytes | None:
        try:
            return self._messages.get(timeout=timeout)
        except queue.Empty:
            return None


def create_redis_client(url: str) -> redis.Redis:
    """Return a client that connects on first use, and reconnects after a broken connection."""
    return redis.Redis.from_url(
        url,
        socket_timeout=SOCKET_TIMEOUT_SECONDS,
        socket_connect_timeout=SOCKET_TIMEOUT_SECONDS,
        retry=Retry(ConstantBackoff(RETRY_INTERVAL_SECONDS), 1),
    )


class RedisOutageError(ConnectionError):
    """A failure that can end without a change to the run's settings. The message is the cause."""

    def __init__(self, cause: str) -> None:
        super().__init__(sanitize_line(cause))
        self.is_reply = cause.partition(" ")[0] in TRANSIENT_CODES


def get_address(client: redis.Redis) -> str:
    """Return the server's HOST:PORT or socket path, without credentials."""
    options = client.connection_pool.connection_kwargs
    return options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"


@contextmanager
def translate_errors(client: redis.Redis) -> Iterator[None]:
    """Raise `RedisOutageError` for a transient failure of `client`, and `UserError` for a permanent one."""
    try:
        yield
    except redis.RedisError as error:
        # The reply to an unknown command repeats its arguments, which for AUTH and HELLO include the password.
        cause = f"{ERROR_CODES.get(type(error), '')} {error}".partition(", with args")[0].strip().rstrip(".")
        outage = RedisOutageError(cause)
        if isinstance(error, redis.AuthenticationError):
            remedy = "Put the current username and password in the `redis` URL."
        elif outage.is_reply or isinstance(error, (redis.ConnectionError, redis.TimeoutError)):
            # After a failover, only a new connection reaches the primary that the host name now resolves to.
            client.connection_pool.disconnect(inuse_connections=False)
            raise outage from None
        elif isinstance(error, exceptions.NoPermissionError):
            remedy = "The user needs the ACL rules `~duelcap:* +ping +rpush +expire +lpop +blpop +del +scan`."
        elif "cluster mode" in cause or isinstance(
            error, (exceptions.AskError, exceptions.ClusterDownError, exceptions.ClusterCrossSlotError)
        ):
            remedy = "Redis cluster mode is not supported: use a standalone server, or `redis: none`."
        else:
            remedy = "Check the `redis` URL, or use `redis: auto`."
        raise UserError(f"Cannot use Redis at {get_address(client)}: {cause}. {remedy}") from None


def push_message(client: redis.Redis, key: str, message: bytes) -> int:
    """Append `message` to the list `key` and renew its expiry. Return the length of the list."""
    with client.pipeline(transaction=False) as pipeline:
        pipeline.rpush(key, message)
        pipeline.expire(key, KEY_TTL_SECONDS)
        # With `raise_on_error`, redis-py puts the command and its payload before the error code.
        replies = pipeline.execute(raise_on_error=False)
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies[0]


class RedisQueue:
    """A Redis list. During an outage, `put` drops its message and `get` returns None."""

    def __init__(self, url: str, key: str) -> None:
        self._client = create_redis_client(url)
        self._key = key
        self._is_rejecting = False

    def put(self, message: bytes) -> None:
        try:
            with translate_errors(self._client):
                push_message(self._client, self._key, message)
            self._is_rejecting = False
        except RedisOutageError as outage:
            # A nearly full server can reject every rollout and still accept the broker's smaller probe.
            if outage.is_reply and not self._is_rejecting:
                logging.getLogger(__name__).warning("Redis rejected a message, which will be reissued: %s.", outage)
            self._is_rejecting = outage.is_reply

    def get(self, timeout: float) -> bytes | None:
        deadline = time.monotonic() + timeout
        while True:
            try:
                with translate_errors(self._client):
                    message = self._pop_message(min(deadline - time.monotonic(), BLOCKING_READ_SECONDS))
            except RedisOutageError:
                message = None
                time.sleep(RETRY_INTERVAL_SECONDS)
            if message is not None or time.monotonic() >= deadline:
                return message

    def _pop_message(self, timeout: float) -> bytes | None:
        # BLPOP rounds to milliseconds and treats 0 as no timeout.
        if timeout < 0.002:
            return cast(bytes | None, self._client.lpop(self._key))
        reply = cast(tuple[bytes, bytes] | None, self._client.blpop([self._key], timeout))
        return None if reply is None else reply[1]
