"""The base class of generators that decode one word at a time: the output layer, teacher forcing and copying."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..configs.schema import GeneratorSettings
from ..corpus.vocabulary import END, PAD, START, Vocabulary
from ..ops.functional import MASKED_LOGIT, Dropout, compute_softmax, gather_log_probs, select_rows
from ..ops.linear import PackedLinear
from ..ops.prefix_tree import PrefixTree
from ..ops.ragged import RaggedIndex, State, gather_state
from . import decoding
from .batch import ImageBatch
from .guidance import CopyContext, CopyHead, Guidance, GuidanceEncoder
from .layers import FeatureNormalizer, RegionProjection
from .protocols import LogProbs


class StepOutput(NamedTuple):
    hidden: Tensor  # [R, H]
    state: State
    attention: Tensor  # [R, N] over regions


@dataclass
class Context:
    """Everything that is computed once per image. It stays [B, ...] however many captions are decoded."""

    generator: "Generator"
    image_count: int
    device: torch.device
    cache: Any  # the result of `build_cache`
    output_proj: PackedLinear
    copy_context: CopyContext | None
    temperature: float

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.output_proj(hidden / self.temperature)

    def init_state(self, rows: RaggedIndex) -> State:
        return self.generator.init_state(self.cache, rows)

    def decode_step(self, rows: RaggedIndex, token_ids: Tensor, state: State) -> tuple[Tensor, StepOutput]:
        """Return the probability of each output column after `token_ids`, float32 [R, C], and the step's output."""
        inputs = self.generator.embed_inputs(self.cache, token_ids, rows.image_indices)
        output = self.generator.forward_step(self.cache, rows, inputs, state)
        probabilities = compute_softmax(self.compute_logits(output.hidden))
        if self.copy_context:
            probabilities = self.copy_context.mix_probabilities(probabilities, output.hidden, rows)
        return probabilities, output

    def get_token_ids(self, image_indices: Tensor, columns: Tensor) -> Tensor:
        return self.copy_context.get_token_ids(image_indices, columns) if self.copy_context else columns + END


class Generator(nn.Module, ABC):
    """A `CaptionPolicy` whose tokenizer is a `Vocabulary`. A subclass supplies the five abstract methods.

    The output layer has no column for PAD, START or UNK, so no decoder can emit them: column j is token END + j.
    """

    supports_cuda_graphs = False

    def __init__(
        self, settings: GeneratorSettings, feature_dim: int, vocabulary: Vocabulary, output_dim: int | None = None
    ) -> None:
        """Regions are projected to `settings.width`, which is also the default size of a step's hidden vector."""
        super().__init__()
        self.settings, self.tokenizer = settings, vocabulary
        self.vocab_size, self.column_count = vocabulary.output_vocab_size, vocabulary.output_vocab_size - END
        self.pooled_normalizer = FeatureNormalizer(feature_dim, "pooled", settings.feature_dropout)
        self.region_proj = RegionProjection(feature_dim, settings.width, settings.view, settings.feature_dropout)
        self.dropout = Dropout(settings.dropout)
        self.output_bias = nn.Parameter(torch.zeros(self.column_count))
        guidance_dim = settings.guidance_width
        self.guidance = GuidanceEncoder(self.vocab_size, guidance_dim, settings.dropout) if settings.guidance else None
        self.copy_head = CopyHead(output_dim or settings.width, guidance_dim) if settings.copying else None

    @abstractmethod
    def build_cache(self, images: ImageBatch, pooled: Tensor, regions: Tensor, guidance: Guidance | None) -> Any:
        """Return the decoder's per-image tensors, from the normalized `pooled` vectors and projected `regions`."""

    @abstractmethod
    def init_state(self, cache: Any, rows: RaggedIndex) -> State: ...

    @abstractmethod
    def embed_inputs(self, cache: Any, token_ids: Tensor, image_indices: Tensor) -> Tensor:
        """Return the part of a step's input that needs no state, which teacher forcing computes in one call."""

    @abstractmethod
    def forward_step(self, cache: Any, rows: RaggedIndex, inputs: Tensor, state: State) -> StepOutput: ...

    @abstractmethod
    def get_output_weight(self) -> Tensor:
        """Return [column_count, H]."""

    def forward_sequence(self, cache: Any, tree: PrefixTree) -> Tensor:
        """Return the hidden vector after each prefix, [P, H]."""
        state, outputs = self.init_state(cache, tree.levels[0]), []
        level_inputs = tree.split_levels(self.embed_inputs(cache, tree.token_ids, tree.image_indices))
        for rows, inputs, parents in zip(tree.levels, level_inputs, tree.parents):
            hidden, state, _ = self.forward_step(cache, rows, inputs, gather_state(state, parents))
            outputs.append(hidden)
        return self.dropout(torch.cat(outputs))

    def encode_images(self, images: ImageBatch, temperature: float = 1) -> Context:
        guidance = self.guidance(images.guidance) if self.guidance else None
        pooled = self.pooled_normalizer(images.pooled, self.output_bias.dtype)
        cache = self.build_cache(images, pooled, self.region_proj(images.regions, images.boxes), guidance)
        output_proj = PackedLinear(
            self.get_output_weight(), self.output_bias / temperature, not torch.is_grad_enabled()
        )
        copy_context = None
        if self.copy_head and guidance:
            copy_context = self.copy_head.build_context(guidance, self.column_count, temperature)
        return Context(self, len(pooled), pooled.device, cache, output_proj, copy_context, temperature)

    sample = staticmethod(decoding.sample_captions)
    beam_search = staticmethod(decoding.beam_search)

    def compute_log_probs(self, context: Context, tokens: Tensor) -> LogProbs:
        """The output layer runs once, on distinct prefixes only."""
        inputs = torch.cat([torch.full_like(tokens[..., :1], START), tokens[..., :-1]], -1)
        tree = PrefixTree.from_tokens(inputs, tokens != PAD)
        order, inverse, rows = tree.image_order
        hidden = select_rows(self.forward_sequence(context.cache, tree), order)
        nodes, columns = inverse[tree.node_indices.flatten()], tokens.flatten() - END
        mask = (columns >= 0) & (columns < self.column_count)
        log_probs, mean_log_probs = gather_log_probs(context.compute_logits(hidden), nodes, columns * mask)
        if context.copy_context:
            generated = torch.where(mask, log_probs, MASKED_LOGIT)
            log_probs, is_copyable = context.copy_context.mix_log_probs(generated, hidden, rows, nodes, tokens)
            mask = mask | is_copyable
        return LogProbs(*(part.view(tokens.shape) for part in (log_probs * mask, mask, mean_log_probs * mask)))
