"""Train PPO to caption the sample scenes from the reward alone. Requires `pip install stable-baselines3`."""

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

ENVIRONMENT_ID = "duelcap.envs:duelcap/Caption-v0"

base_env = gymnasium.make(ENVIRONMENT_ID)  # generates the corpus of sample scenes, which all environments share


def create_vector_env(split):
    settings = {"corpus": base_env.unwrapped.corpus, "max_length": 10, "split": split}
    return make_vec_env(lambda: gymnasium.make(ENVIRONMENT_ID, **settings), n_envs=8, seed=0)


agent = PPO("MultiInputPolicy", create_vector_env("train"), n_steps=128, batch_size=256, learning_rate=1e-3, seed=0)
for step_count in (0, 30_000, 30_000):
    agent.learn(step_count, reset_num_timesteps=False)
    reward, _ = evaluate_policy(agent, create_vector_env("val"), n_eval_episodes=200, deterministic=False)
    print(f"after {agent.num_timesteps:>6} steps: mean CIDEr-D reward on validation scenes {reward:.3f}")
