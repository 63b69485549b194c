"""A reward term with arguments: a penalty on the distance from a target length.

PYTHONPATH=examples duelcap train --recipe scst --set reward.length_reward:compute_length_reward=0.5 \
    --set reward_arguments.length_reward:compute_length_reward.target_length=5
"""

from pydantic import PositiveInt

from duelcap.corpus.caption_batch import Captions


def compute_length_reward(captions: Captions, target_length: PositiveInt, exponent: float = 1) -> list[float]:
    return [-(abs(len(text.split()) - target_length) ** exponent) for text in captions.texts()]
