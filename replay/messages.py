"""Rollout requests and rollouts, and their wire format: msgpack, with arrays as dtype, shape and bytes."""

from typing import Any, Self

import msgpack
import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

SCHEMA_VERSION = 1
_ARRAY_EXTENSION = 1  # the msgpack extension code
_DTYPES = ("<i4", "<i8", "<f4")


class MalformedMessageError(ValueError):
    """Bytes that are not a message of this schema."""


def _pack_array(array: np.ndarray) -> msgpack.ExtType:
    return msgpack.ExtType(_ARRAY_EXTENSION, msgpack.packb([array.dtype.str, array.shape, array.tobytes()]))


def _unpack_array(code: int, data: bytes) -> np.ndarray:
    dtype, shape, content = msgpack.unpackb(data)
    if code != _ARRAY_EXTENSION or dtype not in _DTYPES:
        raise ValueError(f"unsupported extension code {code} or dtype {dtype!r}")
    return np.frombuffer(content, dtype).reshape(shape).copy()


class Message(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid", allow_inf_nan=False)

    def to_bytes(self) -> bytes:
        return msgpack.packb([SCHEMA_VERSION, dict(self)], default=_pack_array)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            schema, fields = msgpack.unpackb(data, ext_hook=_unpack_array)
            if schema != SCHEMA_VERSION:
                raise ValueError(f"schema {schema}, not {SCHEMA_VERSION}")
            return cls.model_validate(fields)
        except (ValueError, TypeError, msgpack.UnpackException) as error:
            raise MalformedMessageError(str(error)) from error


class RolloutRequest(Message):
    """A request for one batch's rollout."""

    id: tuple[int, int, int]  # the learners' attempt, the step that will train on it, and the learner's rank
    images: np.ndarray  # [B]
    seed: int
    min_policy_version: int  # the step of the oldest weights allowed
    compute_rewards: bool  # false in warm-up, when only the captions are needed


class Rollout(Message):
    request_id: tuple[int, int, int]
    policy_version: int  # the step of the weights that sampled
    tokens: np.ndarray  # [B, S, T] int32
    log_probs: np.ndarray  # [B, S, T] under those weights
    advantages: np.ndarray  # [B, S, T]
    greedy_tokens: np.ndarray  # [B, T] int32
    metrics: dict[str, float]  # the reward, its terms and other means for the log
    actor_name: str = ""
    busy_seconds: float = 0
    idle_seconds: float = 0  # before it received the request

    @model_validator(mode="after")
    def _check_arrays(self) -> Any:
        shape = self.tokens.shape
        if len(shape) != 3 or not shape == self.log_probs.shape == self.advantages.shape:
            raise ValueError("tokens, log-probabilities and advantages differ in shape")
        if self.tokens.dtype.kind != "i" or not (np.isfinite(self.log_probs) & np.isfinite(self.advantages)).all():
            raise ValueError("a rollout holds integer tokens, and finite log-probabilities and advantages")
        return self
