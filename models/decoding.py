"""Sampling, greedy decoding and beam search for every `Generator`. `CaptionPolicy` describes their arguments."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from ..corpus.vocabulary import END, PAD, START
from ..ops.functional import sample_tokens
from ..ops.ragged import RaggedIndex, State, gather_state, select_active_rows


class DecodingContext(Protocol):
    image_count: int
    device: torch.device

    def init_state(self, rows: RaggedIndex) -> State: ...

    def decode_step(self, rows: RaggedIndex, token_ids: Tensor, state: State) -> tuple[Tensor, Any]: ...

    def get_token_ids(self, image_indices: Tensor, columns: Tensor) -> Tensor: ...


@torch.no_grad()
def sample_captions(
    context: DecodingContext, rows: RaggedIndex, uniforms: Tensor, prefixes: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Unless `rows` is static, an image's captions with equal prefixes share a decoder row, and finished ones drop out.

    Continuations of a prefix therefore branch from its state, which is computed once.
    """
    tokens, log_probs = torch.full_like(uniforms, PAD, dtype=torch.int64), torch.zeros_like(uniforms)
    image_indices, active = rows.image_indices, torch.arange(len(uniforms), device=uniforms.device)
    nodes = None  # the decoder row of each active caption
    if not rows.is_static:
        unique_images, nodes = image_indices.unique(return_inverse=True)
        rows = RaggedIndex(unique_images, rows.image_count)
    token_ids, state = torch.full_like(rows.image_indices, START), context.init_state(rows)
    for t in range(uniforms.shape[1]):
        probabilities, (_, state, _) = context.decode_step(rows, token_ids, state)
        columns = sample_tokens(probabilities, nodes, uniforms[active, t])
        token_ids = context.get_token_ids(image_indices[active], columns)
        token_probabilities = probabilities[active if nodes is None else nodes, columns]
        if prefixes is not None:
            is_sampled = prefixes[active, t] == PAD
            token_ids = torch.where(is_sampled, token_ids, prefixes[active, t])
            token_probabilities = torch.where(is_sampled, token_probabilities, 1)
        tokens[active, t], log_probs[active, t] = token_ids, token_probabilities.log()
        if nodes is None:
            continue
        unfinished = (token_ids != END).nonzero()[:, 0]
        if not len(unfinished):
            break
        children, nodes = (nodes[unfinished] << 32 | token_ids[unfinished]).unique(return_inverse=True)
        active, parents, token_ids = active[unfinished], children >> 32, children & 0xFFFFFFFF
        rows, state = RaggedIndex(rows.image_indices[parents], rows.image_count), gather_state(state, parents)
    is_after_end = (tokens == END).cumsum(1) > (tokens == END)
    return tokens.masked_fill(is_after_end, PAD), log_probs.masked_fill(is_after_end, 0)


@torch.no_grad()
def beam_search(context: DecodingContext, beam_width: int, max_length: int, length_penalty: float = 0) -> Tensor:
    """A beam is pruned once it scores below its image's best finished caption, which is exact without a penalty."""
    image_count, device = context.image_count, context.device
    rows, images = RaggedIndex.create_uniform(image_count, 1, device), torch.arange(image_count, device=device)
    slots = images * beam_width  # each decoder row's flat index in the [B, beam_width] table of beams
    scores = torch.zeros(image_count, beam_width, device=device)
    tokens = torch.full((image_count, beam_width, max_length), PAD, device=device)
    best_tokens, best_scores = tokens[:, 0], torch.full((image_count,), -math.inf, device=device)
    token_ids, state = torch.full_like(images, START), context.init_state(rows)
    for t in range(max_length):
        probabilities, (_, state, _) = context.decode_step(rows, token_ids, state)
        if t == 0:
            probabilities[:, 0] = 0  # END: under a high-entropy model, the empty caption is the most probable
        top_probabilities, columns = probabilities.topk(candidate_count := min(beam_width, probabilities.shape[1]))
        candidates = scores.new_full((scores.numel(), candidate_count), -math.inf)
        candidates[slots] = scores.flatten()[slots, None] + top_probabilities.log()
        scores, selected = candidates.view(image_count, -1).topk(beam_width)
        beams = selected // candidate_count
        slot_rows = slots.new_zeros(scores.numel()).index_copy_(0, slots, torch.arange(len(slots), device=device))
        parents = slot_rows.view_as(beams).gather(1, beams)
        token_ids = context.get_token_ids(images[:, None], columns[parents, selected % candidate_count])
        tokens = tokens[images[:, None], beams]
        tokens[:, :, t] = token_ids

        normalized, is_finished = scores / (t + 1) ** length_penalty, (token_ids == END) | (t == max_length - 1)
        top_scores, top_beams = normalized.masked_fill(~is_finished, -math.inf).max(1)
        best_tokens = torch.where((top_scores > best_scores)[:, None], tokens[images, top_beams], best_tokens)
        best_scores = torch.maximum(top_scores, best_scores)
        scores = scores.masked_fill(is_finished | (normalized <= best_scores[:, None]), -math.inf)
        slots, rows = select_active_rows(scores > -math.inf)
        if not len(slots):
            break
        token_ids, state = token_ids.flatten()[slots], gather_state(state, parents.flatten()[slots])
    return best_tokens
