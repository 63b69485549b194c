"""The Up-Down decoder, which with guidance is IDGAN's generator (Eq. 3 to 9)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..configs.schema import GeneratorSettings
from ..corpus.vocabulary import Vocabulary
from ..ops.additive_attention import AttentionCache
from ..ops.functional import apply_lstm_cell, select_rows
from ..ops.linear import Linear, PackedLinear
from ..ops.ragged import RaggedIndex, State
from .batch import ImageBatch
from .generator import Generator, StepOutput
from .guidance import Guidance
from .layers import AdditiveAttention, TokenEmbedding


@dataclass
class UpDownCache:
    context_gates: Tensor  # [B, 4H] the image's and the guidance's term of the attention LSTM's gates
    attention: AttentionCache
    input_proj: PackedLinear
    attention_lstm_proj: PackedLinear
    language_lstm_proj: PackedLinear


class UpDown(Generator):
    supports_cuda_graphs = True

    def __init__(self, settings: GeneratorSettings, feature_dim: int, vocabulary: Vocabulary) -> None:
        super().__init__(settings, feature_dim, vocabulary)
        dim, guidance_dim = settings.width, settings.guidance_width
        self.embedding = TokenEmbedding(self.vocab_size, settings.embedding)
        self.pooled_proj = Linear(feature_dim, dim)
        self.guidance_attention = AdditiveAttention(guidance_dim, dim, settings.attention) if self.guidance else None
        # The attention LSTM's weight, in three parts: for the image, for the token, and for the state.
        self.context_proj = Linear(2 * dim + guidance_dim if self.guidance else dim, 4 * dim)
        self.input_proj = Linear(settings.embedding, 4 * dim, bias=False)
        self.attention_lstm_proj = Linear(2 * dim, 4 * dim, bias=False)
        self.attention = AdditiveAttention(dim, dim, settings.attention)
        self.language_lstm_proj = Linear(3 * dim, 4 * dim)
        self.output = Linear(dim, self.column_count, bias=False)

    def build_cache(
        self, images: ImageBatch, pooled: Tensor, regions: Tensor, guidance: Guidance | None
    ) -> UpDownCache:
        regions = self.dropout(regions.relu())
        parts = [self.dropout(self.pooled_proj(pooled).relu())]
        if guidance and self.guidance_attention:  # Eq. 3
            attention = self.guidance_attention.build_cache(regions, images.counts)
            parts += [
                attention(guidance.mean, RaggedIndex.create_uniform(len(pooled), 1, pooled.device))[0],
                guidance.mean,
            ]
        return UpDownCache(
            self.context_proj(torch.cat(parts, 1)),
            self.attention.build_cache(regions, images.counts),
            self.input_proj.pack_for_decoding(),
            self.attention_lstm_proj.pack_weight(),
            self.language_lstm_proj.pack_weight(),
        )

    def init_state(self, cache: UpDownCache, rows: RaggedIndex) -> State:
        return (cache.context_gates.new_zeros(len(rows), self.settings.width),) * 4

    def embed_inputs(self, cache: UpDownCache, token_ids: Tensor, image_indices: Tensor) -> Tensor:
        gates = self.embedding(token_ids, lambda x: cache.input_proj(self.dropout(x.relu())))
        return gates + select_rows(cache.context_gates, image_indices)

    def forward_step(self, cache: UpDownCache, rows: RaggedIndex, inputs: Tensor, state: State) -> StepOutput:
        h1, c1, h2, c2 = state  # of the attention LSTM and of the language LSTM
        h1, c1 = apply_lstm_cell(inputs, cache.attention_lstm_proj(torch.cat([h2, h1], 1)), c1)  # Eq. 5
        attended, weights = cache.attention(h1, rows)  # Eq. 6
        h2, c2 = apply_lstm_cell(cache.language_lstm_proj(torch.cat([attended, h1, h2], 1)), None, c2)  # Eq. 7 and 8
        return StepOutput(h2, (h1, c1, h2, c2), weights)

    def get_output_weight(self) -> Tensor:
        return self.output.weight
