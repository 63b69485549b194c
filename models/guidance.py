"""IDGAN's guidance captions: encoding them (Eq. 1) and copying words from them (Eq. 10 to 13)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..corpus.vocabulary import END, PAD
from ..ops.additive_attention import AttentionCache
from ..ops.device import trim_padding
from ..ops.functional import MASKED_LOGIT, Dropout, compute_masked_mean, create_length_mask, select_rows
from ..ops.linear import Linear, PackedLinear
from ..ops.ragged import RaggedIndex
from .layers import AdditiveAttention, TextLSTM


@dataclass
class Guidance:
    """Each image's guidance captions, concatenated without their end tokens."""

    token_ids: Tensor  # [B, M], padded with PAD
    states: Tensor  # [B, M, G]
    counts: Tensor  # [B]
    caption_indices: Tensor  # [B, M] the caption that each token comes from
    mean: Tensor  # [B, G]


class GuidanceEncoder(nn.Module):
    """Each caption starts from a zero state, so the step count is the longest caption's length, not the total."""

    def __init__(self, vocab_size: int, hidden_size: int, dropout: float) -> None:
        super().__init__()
        self.lstm, self.dropout = TextLSTM(vocab_size, hidden_size, dropout), Dropout(dropout)

    def forward(self, captions: Tensor) -> Guidance:
        captions = torch.where(captions > END, captions, PAD)
        states, node_indices = self.lstm(captions)
        mask = captions.flatten(1) != PAD
        order = trim_padding((~mask).to(torch.uint8).argsort(dim=1, stable=True), mask, multiple=8)
        token_ids = captions.flatten(1).gather(1, order)
        states = select_rows(self.dropout(states), node_indices.flatten(1).gather(1, order))
        mean = compute_masked_mean(states, token_ids != PAD)
        return Guidance(token_ids, states, mask.sum(1), order // captions.shape[2], mean)


@dataclass
class CopyContext:
    guidance: Guidance
    attention: AttentionCache
    pointer_proj: PackedLinear
    columns: Tensor  # [B, M] the output column to which each position adds its probability
    column_count: int  # of the output layer
    temperature: float

    def compute_log_gates(self, hidden: Tensor, rows: RaggedIndex) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities of generating [R] and of copying each position [R, M]."""
        states, counts = self.guidance.states, self.guidance.counts[rows.image_indices]
        projected = self.pointer_proj(torch.cat([hidden, self.attention(hidden, rows)[0]], 1))
        query, gate = projected.split(states.shape[2], 1)
        scores = rows.ungroup_rows(rows.group_rows(query) @ states.mT).float() / self.temperature
        scores = torch.where(create_length_mask(counts, states.shape[1]), scores, MASKED_LOGIT)
        gate = torch.where(counts > 0, gate[:, 0].float() / self.temperature, MASKED_LOGIT)
        return functional.logsigmoid(-gate), functional.logsigmoid(gate)[:, None] + scores.log_softmax(1)

    def mix_probabilities(self, probabilities: Tensor, hidden: Tensor, rows: RaggedIndex) -> Tensor:
        """Eq. 13 for all words: [R, V] -> [R, V + M]. A word's generated and copied probabilities are summed."""
        log_generate, log_copy = self.compute_log_gates(hidden, rows)
        mixed = torch.cat([probabilities.mul_(log_generate.exp()[:, None]), torch.zeros_like(log_copy)], 1)
        return mixed.scatter_add_(1, self.columns[rows.image_indices], log_copy.exp())

    def mix_log_probs(
        self, generated: Tensor, hidden: Tensor, rows: RaggedIndex, nodes: Tensor, tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return Eq. 13 for `tokens` [B, S, T] only, and whether each occurs in the guidance. Both are flat."""
        log_generate, log_copy = self.compute_log_gates(hidden, rows)
        targets = tokens.flatten(1)[:, :, None]
        matches = ((targets == self.guidance.token_ids[:, None]) & (targets != PAD)).flatten(0, 1)
        copied = torch.where(matches, select_rows(log_copy, nodes), MASKED_LOGIT).logsumexp(1)
        return torch.logaddexp(select_rows(log_generate, nodes) + generated, copied), matches.any(1)

    def get_token_ids(self, image_indices: Tensor, columns: Tensor) -> Tensor:
        rare_ids = self.guidance.token_ids[image_indices, (columns - self.column_count).clamp(min=0)]
        return torch.where(columns < self.column_count, columns + END, rare_ids)


class CopyHead(nn.Module):
    def __init__(self, hidden_size: int, guidance_dim: int) -> None:
        super().__init__()
        self.attention = AdditiveAttention(hidden_size, guidance_dim, guidance_dim)
        # W_g of Eq. 11, with U_o of Eq. 12 as the last output.
        self.pointer_proj = Linear(hidden_size + guidance_dim, guidance_dim + 1)

    def build_context(self, guidance: Guidance, column_count: int, temperature: float) -> CopyContext:
        attention, ids = self.attention.build_cache(guidance.states, guidance.counts.clamp(min=1)), guidance.token_ids
        # A rare word has no column in the output layer, so it gets an extra one: that of its first position.
        first_positions = (ids[:, :, None] == ids[:, None]).to(torch.uint8).argmax(2)
        columns = torch.where(ids - END < column_count, (ids - END).clamp(min=0), column_count + first_positions)
        return CopyContext(
            guidance, attention, self.pointer_proj.pack_for_decoding(), columns, column_count, temperature
        )
