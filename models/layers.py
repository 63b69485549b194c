"""Layers that generators and reward models share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..corpus.vocabulary import PAD, UNK
from ..ops.additive_attention import AttentionCache
from ..ops.functional import Dropout, apply_lstm_cell, map_unique, select_rows
from ..ops.linear import Linear
from ..ops.prefix_tree import PrefixTree
from ..ops.ragged import State, gather_state


class FeatureNormalizer(nn.Module):
    """Standardizes the features of one `view` by the training split's statistics, then applies dropout."""

    mean: Tensor
    std: Tensor

    def __init__(self, feature_dim: int, view: str, dropout: float = 0) -> None:
        super().__init__()
        self.view = view
        self.register_buffer("mean", torch.zeros(feature_dim))
        self.register_buffer("std", torch.ones(feature_dim))
        self.dropout = Dropout(dropout)

    def set_statistics(self, mean: Tensor, std: Tensor) -> None:
        self.mean.copy_(mean)
        # The lower bound keeps a dimension that is nearly constant in training from dominating on new images.
        self.std.copy_(std.clamp(min=0.1 * float(std.mean()) + 1e-6))

    def forward(self, features: Tensor, dtype: torch.dtype) -> Tensor:
        return self.dropout(features.to(torch.float32, copy=True).sub_(self.mean).div_(self.std).to(dtype))


class RegionProjection(nn.Module):
    """Features [B, N, D] and their boxes [B, N, 4] -> [B, N, output_dim]."""

    def __init__(self, feature_dim: int, output_dim: int, view: str, dropout: float) -> None:
        super().__init__()
        self.normalizer = FeatureNormalizer(feature_dim, view, dropout)
        self.linear = Linear(feature_dim + 4, output_dim)

    def forward(self, regions: Tensor, boxes: Tensor) -> Tensor:
        dtype = self.linear.weight.dtype
        return self.linear(torch.cat([self.normalizer(regions, dtype), (4 * boxes - 2).to(dtype)], -1))


class TokenEmbedding(nn.Module):
    """Ids from `vocab_size` on are rare words, which share the embedding of UNK."""

    def __init__(self, vocab_size: int, embedding_dim: int, std: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(vocab_size, embedding_dim) * std)

    def forward(self, token_ids: Tensor, transform: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """`transform` is applied to the embeddings, and must treat each row independently."""
        token_ids = torch.where(token_ids < len(self.weight), token_ids, UNK)
        if transform is None:
            return select_rows(self.weight, token_ids)
        return map_unique(lambda ids: transform(select_rows(self.weight, ids)), token_ids)


class TextLSTM(nn.Module):
    """Encodes captions: IDGAN's Eq. 1 and 14."""

    def __init__(self, vocab_size: int, hidden_size: int, dropout: float) -> None:
        super().__init__()
        self.embedding, self.dropout = TokenEmbedding(vocab_size, hidden_size), Dropout(dropout)
        self.input_proj = Linear(hidden_size, 4 * hidden_size)
        self.hidden_proj = Linear(hidden_size, 4 * hidden_size, bias=False)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """[..., T] -> the states of all distinct prefixes [P, H], and each position's index into them."""
        flat = tokens.reshape(1, -1, tokens.shape[-1])
        tree = PrefixTree.from_tokens(flat, flat != PAD)
        levels = tree.split_levels(self.embedding(tree.token_ids, lambda x: self.input_proj(self.dropout(x))))
        hidden_proj, states = self.hidden_proj.pack_weight(), []
        state: State = (levels[0].new_zeros(len(levels[0]), self.hidden_proj.in_features),) * 2
        for input_gates, parents in zip(levels, tree.parents):
            hidden, cell = gather_state(state, parents)
            state = apply_lstm_cell(input_gates, hidden_proj(hidden), cell)
            states.append(state[0])
        return torch.cat(states), tree.node_indices.view(tokens.shape)


class AdditiveAttention(nn.Module):
    """IDGAN's Eq. 3, 6 and 10, and GLRA's Eq. 6."""

    def __init__(self, query_dim: int, value_dim: int, hidden_size: int) -> None:
        super().__init__()
        self.q_proj, self.k_proj = Linear(query_dim, hidden_size, bias=False), Linear(value_dim, hidden_size)
        self.score_weight = nn.Parameter(torch.empty(hidden_size).uniform_(-(hidden_size**-0.5), hidden_size**-0.5))

    def build_cache(self, values: Tensor, counts: Tensor) -> AttentionCache:
        """`values` is [B, N, D], of which each image uses the first `counts` (at least one)."""
        return AttentionCache(self.q_proj.pack_weight(), self.k_proj(values), self.score_weight, values, counts)
