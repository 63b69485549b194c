"""A pre-norm Transformer decoder with a KV cache, and token embeddings tied to the output layer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..configs.schema import GeneratorSettings
from ..corpus.vocabulary import END, Vocabulary
from ..ops.functional import create_length_mask, select_rows
from ..ops.linear import Linear
from ..ops.multihead_attention import KVCache
from ..ops.prefix_tree import PrefixTree
from ..ops.ragged import RaggedIndex, State
from .batch import ImageBatch
from .generator import Generator, StepOutput
from .guidance import Guidance
from .layers import TokenEmbedding

LEARNED_POSITION_COUNT = 128  # rows of the stored position embedding, independent of `max_length`
POSITION_STD = 0.2


class DecoderLayer(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(3))
        self.cross_kv_proj = Linear(dim, 2 * dim)
        self.qkv_proj, self.self_out_proj = Linear(dim, 3 * dim), Linear(dim, dim)
        self.cross_q_proj, self.cross_out_proj = Linear(dim, dim), Linear(dim, dim)
        self.up_proj, self.down_proj = Linear(dim, 4 * dim), Linear(4 * dim, dim)
        for output_proj in (self.self_out_proj, self.cross_out_proj, self.down_proj):
            nn.init.normal_(output_proj.weight, std=0.01)  # the token embedding dominates the initial residual stream


class LayerCache:
    """A layer's packed weights, and its keys and values for the encoder's `memory`."""

    def __init__(self, layer: DecoderLayer, memory: Tensor) -> None:
        self.norms, self.cross_attention = layer.norms, KVCache(layer.cross_kv_proj(memory))
        self.qkv_proj, self.self_out_proj, self.cross_q_proj, self.cross_out_proj, self.up_proj, self.down_proj = map(
            Linear.pack_for_decoding,
            (
                layer.qkv_proj,
                layer.self_out_proj,
                layer.cross_q_proj,
                layer.cross_out_proj,
                layer.up_proj,
                layer.down_proj,
            ),
        )


@dataclass
class TransformerCache:
    pooled: Tensor  # [B, W], added at every position
    layers: list[LayerCache]
    memory_mask: Tensor  # [B, N]
    region_count: int  # regions come first in the memory, and guidance tokens follow


class Transformer(Generator):
    supports_cuda_graphs = True

    def __init__(self, settings: GeneratorSettings, feature_dim: int, vocabulary: Vocabulary) -> None:
        super().__init__(settings, feature_dim, vocabulary)
        self.dim = dim = settings.width
        self.embedding = TokenEmbedding(self.vocab_size, dim, std=0.02)
        self.position_embedding = nn.Parameter(torch.randn(LEARNED_POSITION_COUNT, dim) * POSITION_STD)
        self.pooled_proj = Linear(feature_dim, dim)
        nn.init.normal_(self.pooled_proj.weight, std=0.2 * feature_dim**-0.5)
        self.guidance_proj = Linear(settings.guidance_width, dim) if settings.guidance else None
        self.memory_norm, self.norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.layers = nn.ModuleList(DecoderLayer(dim) for _ in range(settings.layers))

    def build_cache(
        self, images: ImageBatch, pooled: Tensor, regions: Tensor, guidance: Guidance | None
    ) -> TransformerCache:
        memory, mask = regions, create_length_mask(images.counts, regions.shape[1])
        if guidance and self.guidance_proj:
            memory = torch.cat([memory, self.guidance_proj(guidance.states)], 1)
            mask = torch.cat([mask, create_length_mask(guidance.counts, guidance.states.shape[1])], 1)
        memory = self.memory_norm(memory)
        layers = [LayerCache(layer, memory) for layer in self.layers]  # type: ignore[arg-type]
        return TransformerCache(self.pooled_proj(pooled), layers, mask, regions.shape[1])

    def init_state(self, cache: TransformerCache, rows: RaggedIndex) -> State:
        """Each layer's keys and values so far: [R, t, 2W]."""
        return (cache.pooled.new_zeros(len(rows), 0, 2 * self.dim),) * len(cache.layers)

    def embed_inputs(self, cache: TransformerCache, token_ids: Tensor, image_indices: Tensor) -> Tensor:
        return self.embedding(token_ids) * self.dim**0.5 + select_rows(cache.pooled, image_indices)

    def forward_step(self, cache: TransformerCache, rows: RaggedIndex, inputs: Tensor, state: State) -> StepOutput:
        past, position = list(state), state[0].shape[1]

        def compute_self_attention(layer_index: int, query: Tensor, keys_values: Tensor) -> Tensor:
            past[layer_index] = torch.cat([past[layer_index], keys_values[:, None]], 1)
            return KVCache(past[layer_index]).compute_unmasked_attention(query)

        x = inputs + self._embed_positions(position + 1)[position]
        hidden, weights = self._forward_layers(cache, rows, x, compute_self_attention)
        return StepOutput(hidden, tuple(past), weights.mean(1)[:, : cache.region_count])

    def forward_sequence(self, cache: TransformerCache, tree: PrefixTree) -> Tensor:
        """Compute all positions at once. Only self-attention sees whole captions; the rest sees distinct prefixes."""
        order, inverse, rows = tree.padded_image_order
        length, depth = tree.node_indices.shape[1], len(tree.levels)
        flat_positions, nodes = tree.positions[order], inverse[tree.node_indices[:, :depth]]
        captions = RaggedIndex(flat_positions // length, len(nodes), rows.rows_per_image and length)
        positions = flat_positions % length
        causal_mask = create_length_mask(positions + 1, depth)

        def compute_self_attention(_: int, query: Tensor, keys_values: Tensor) -> Tensor:
            return KVCache(select_rows(keys_values, nodes)).compute_attention(query, captions, causal_mask)[0]

        x = self.embed_inputs(cache, tree.token_ids[order], rows.image_indices)
        x = self.dropout(x + select_rows(self._embed_positions(depth), positions))
        return select_rows(self._forward_layers(cache, rows, x, compute_self_attention)[0], inverse)

    def _embed_positions(self, length: int) -> Tensor:
        """Return at least `length` position embeddings. Each repetition of the table adds its own fixed sinusoid."""
        table = self.position_embedding
        if length <= len(table):
            return table
        block_indices = torch.arange(-(-length // len(table)), device=table.device)
        offsets = (block_indices[:, None, None] * torch.arange(self.dim, device=table.device)).sin() * POSITION_STD
        return (table + offsets.to(table)).flatten(0, 1)

    def _forward_layers(
        self, cache: TransformerCache, rows: RaggedIndex, x: Tensor, self_attention: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the hidden vectors and the last layer's cross-attention weights."""
        mask = cache.memory_mask[rows.image_indices]
        for index, layer in enumerate(cache.layers):
            query, keys_values = layer.qkv_proj(layer.norms[0](x)).split([self.dim, 2 * self.dim], 1)
            x = x + self.dropout(layer.self_out_proj(self_attention(index, query, keys_values)))
            attended, weights = layer.cross_attention.compute_attention(
                layer.cross_q_proj(layer.norms[1](x)), rows, mask
            )
            x = x + self.dropout(layer.cross_out_proj(attended))
            x = x + self.dropout(layer.down_proj(self.dropout(layer.up_proj(layer.norms[2](x)).relu())))
        return self.norm(x), weights

    def get_output_weight(self) -> Tensor:
        return self.embedding.weight[END:]
