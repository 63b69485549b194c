"""A generator from outside the package: a GRU that reads the pooled image vector at every step.

PYTHONPATH=examples duelcap train --recipe scst --set generator.kind=gru_generator:GruGenerator \
    --set generator.arguments.layer_count=2
"""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from duelcap.configs.schema import GeneratorSettings
from duelcap.corpus.vocabulary import Vocabulary
from duelcap.models.generator import Generator, StepOutput
from duelcap.models.layers import TokenEmbedding


class GruGenerator(Generator):
    def __init__(
        self, settings: GeneratorSettings, feature_dim: int, vocabulary: Vocabulary, layer_count: PositiveInt = 1
    ) -> None:
        super().__init__(settings, feature_dim, vocabulary)
        self.embedding = TokenEmbedding(self.vocab_size, settings.width)
        self.pooled_proj = nn.Linear(feature_dim, settings.width)
        self.cells = nn.ModuleList(nn.GRUCell(settings.width, settings.width) for _ in range(layer_count))
        self.output = nn.Linear(settings.width, self.column_count, bias=False)

    def build_cache(self, images, pooled, regions, guidance) -> Tensor:
        return self.pooled_proj(pooled)

    def init_state(self, cache, rows) -> tuple[Tensor, ...]:
        return (cache[rows.image_indices].tanh(),) * len(self.cells)

    def embed_inputs(self, cache, token_ids, image_indices) -> Tensor:
        return self.embedding(token_ids) + cache[image_indices]

    def forward_step(self, cache, rows, inputs, state) -> StepOutput:
        next_state = []
        for cell, hidden in zip(self.cells, state):
            inputs = cell(inputs, hidden)
            next_state.append(inputs)
        return StepOutput(inputs, tuple(next_state), attention=torch.ones_like(inputs[:, :1]))

    def get_output_weight(self) -> Tensor:
        return self.output.weight
