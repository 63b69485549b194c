"""A generator that implements only the protocol, over characters, with special ids unlike the vocabulary's."""

import string
from itertools import takewhile

import torch
from torch import nn

from duelcap.models.protocols import LogProbs
from duelcap.ops.ragged import RaggedIndex


class CharacterTokenizer:
    characters = "ab\0" + string.ascii_lowercase[2:] + " "
    pad_id, end_id = 2, len(characters)

    def __len__(self):
        return self.end_id + 1

    def encode(self, text):
        return [self.characters.index(character) for character in text.lower() if character in self.characters]

    def decode(self, ids):
        return "".join(self.characters[i] for i in takewhile(lambda i: i not in (self.pad_id, self.end_id), ids))


class CharacterPolicy(nn.Module):
    """Each position's distribution depends on the image alone. The position table's first factor is frozen."""

    supports_cuda_graphs = False

    def __init__(self, settings, feature_dim, vocabulary):
        super().__init__()
        self.tokenizer = CharacterTokenizer()
        self.position_codes = nn.Parameter(torch.randn(64, 64), requires_grad=False)
        self.position_proj, self.image_proj = (nn.Linear(dim, len(self.tokenizer)) for dim in (64, feature_dim))

    def encode_images(self, images, temperature=1):
        logits = (
            self.position_proj(self.position_codes) + self.image_proj(images.pooled.to(self.position_codes))[:, None]
        )
        is_padding = torch.arange(len(self.tokenizer), device=logits.device) == self.tokenizer.pad_id
        return (logits.float() / temperature).masked_fill(is_padding, -30).log_softmax(2)

    def sample(self, context, rows, uniforms, prefixes=None):
        log_probs = context[rows.image_indices, : uniforms.shape[1]]
        sampled = (log_probs.exp().cumsum(2) <= uniforms[..., None]).sum(2).clamp(max=self.tokenizer.end_id)
        tokens = torch.where(uniforms < 0, log_probs.argmax(2), sampled)
        tokens = tokens if prefixes is None else torch.where(prefixes == self.tokenizer.pad_id, tokens, prefixes)
        is_after_end = (tokens == self.tokenizer.end_id).cumsum(1) > (tokens == self.tokenizer.end_id)
        token_log_probs = log_probs.gather(2, tokens[..., None])[..., 0]
        return tokens.masked_fill(is_after_end, self.tokenizer.pad_id), token_log_probs * ~is_after_end

    def beam_search(self, context, beam_width, max_length, length_penalty):
        rows = RaggedIndex.create_uniform(len(context), 1, context.device)
        return self.sample(context, rows, context.new_full((len(context), max_length), -1))[0]

    def compute_log_probs(self, context, tokens):
        log_probs, mask = context[:, None, : tokens.shape[2]].expand(*tokens.shape, -1), tokens != self.tokenizer.pad_id
        return LogProbs(log_probs.gather(3, tokens[..., None])[..., 0] * mask, mask, log_probs.mean(3) * mask)
