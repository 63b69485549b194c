from redis_process import redis_server  # noqa: F401
