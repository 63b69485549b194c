"""Scores for captions as text, equal to pycocoevalcap's, with confidence intervals and paired comparisons."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, count
from typing import Any

import numpy as np

from ..errors import UserError
from .bleu import compute_bleu_statistics
from .bootstrap import SufficientStatistics, compute_interval, resample_scores
from .cider import CiderD
from .diversity import compute_diversity
from .java import ScorerUnavailableError, compute_java_score
from .ptb import is_unspaced
from .results import ImageId
from .retrieval import compute_retrieval_statistics
from .rouge import compute_rouge_l
from .tokenizer import TOKENIZER_NAME, tokenize

MIN_RELIABLE_IMAGE_COUNT = 100
MAX_CAPTION_CHARACTERS = 10_000


def _compute_offsets(rows: Iterable[Sequence[Any]]) -> np.ndarray:
    return np.cumsum([0, *map(len, rows)])


class References:
    """The references of a set of images, tokenized and indexed once. Document frequencies are counted over them."""

    def __init__(self, references: Sequence[Sequence[str]]) -> None:
        self.tokens = [[tokenize(text) for text in group] for group in references]
        # A token that occurs only in candidates gets its own id too, because CIDEr-D distinguishes unknown tokens.
        self.token_ids: dict[str, int] = defaultdict(count(1).__next__)
        self._cider = CiderD.build(*self._encode_captions(list(chain(*self.tokens))), _compute_offsets(self.tokens))

    def _encode_captions(self, captions: Sequence[Sequence[str]]) -> tuple[np.ndarray, np.ndarray]:
        return np.fromiter(map(self.token_ids.__getitem__, chain(*captions)), np.int32), _compute_offsets(captions)

    def compute_statistics(self, captions: Sequence[Sequence[str]]) -> dict[str, SufficientStatistics]:
        """Return the BLEU, ROUGE-L and CIDEr statistics of one tokenized caption for each image."""
        if len(captions) != len(self.tokens):
            raise UserError(f"Expected one caption for each of {len(self.tokens)} images, got {len(captions)}.")
        matches = self._cider.index.match_by_sorting(*self._encode_captions(captions))
        rouge_scores = np.fromiter(map(compute_rouge_l, captions, self.tokens), float)
        cider_scores = self._cider.score_matches(np.arange(len(captions)), matches)
        return compute_bleu_statistics(self._cider.index, matches) | {
            "ROUGE_L": SufficientStatistics.from_image_scores(rouge_scores),
            "CIDEr": SufficientStatistics.from_image_scores(cider_scores),
        }

    def cider(self, captions: Sequence[str]) -> np.ndarray:
        """Return the official CIDEr of one caption per image, in the order of the references."""
        return self.compute_statistics([tokenize(text) for text in captions])["CIDEr"].per_image[:, 0]


@dataclass(frozen=True)
class Scores:
    """Scores by name, on pycocoevalcap's scale. The arrays in `per_image` are in the order of `image_ids`."""

    image_ids: list[ImageId]
    values: dict[str, float]
    per_image: dict[str, np.ndarray]
    resampled: dict[str, np.ndarray]
    diversity: dict[str, float]
    tokenization: str
    absent: dict[str, str]  # the name of a requested score -> the cause of its failure
    warnings: list[str]

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% bootstrap intervals over images."""
        return {name: compute_interval(values) for name, values in self.resampled.items()}

    def to_json(self) -> dict[str, Any]:
        return {
            **self.values,
            "images": len(self.image_ids),
            "scale": "pycocoevalcap's: CIDEr runs from 0 to 10, the others from 0 to 1",
            "intervals": {name: list(bounds) for name, bounds in self.intervals.items()},
            "diversity": self.diversity,
            "tokenization": self.tokenization,
            "absent": self.absent,
            "warnings": self.warnings,
        }

    def rows(self) -> list[dict[str, Any]]:
        """Return each image's id and scores."""
        columns = {"image_id": self.image_ids, **{name: values.tolist() for name, values in self.per_image.items()}}
        return [dict(zip(columns, row)) for row in zip(*columns.values())]


def score[Id: ImageId](
    captions: Mapping[Id, str],
    references: Mapping[Id, Sequence[str]],
    *,
    meteor: bool = True,
    spice: bool = False,
    self_retrieval: bool = False,
    training_captions: Iterable[str] | None = None,
) -> Scores:
    """Score the images in `captions`. A Java scorer that fails is listed in `Scores.absent`."""
    _validate_inputs(captions, references)
    image_ids = sorted(captions, key=str)  # the bootstrap resamples must not depend on the order of the input
    indexed_references = References([references[image_id] for image_id in image_ids])
    tokens = [tokenize(captions[image_id]) for image_id in image_ids]
    statistics = indexed_references.compute_statistics(tokens)
    if self_retrieval:
        statistics |= compute_retrieval_statistics(tokens, indexed_references.tokens)
    values = {name: value.compute_corpus_score() for name, value in statistics.items()}
    absent = {}
    for name in compress(("METEOR", "SPICE"), (meteor, spice)):
        try:
            values[name], statistics[name] = compute_java_score(name, tokens, indexed_references.tokens)
        except ScorerUnavailableError as error:
            absent[name] = str(error)
    script_note = ", unspaced scripts by character" if any(map(is_unspaced, indexed_references.token_ids)) else ""
    return Scores(
        image_ids=list(image_ids),
        values=values,
        per_image={name: value.compute_score(value.per_image) for name, value in statistics.items()},
        resampled=resample_scores(statistics),
        diversity=compute_diversity(tokens, training_captions),
        tokenization=f"{TOKENIZER_NAME} (Penn Treebank, lower case, no punctuation{script_note})",
        absent=absent,
        warnings=list(_generate_warnings(tokens, len(references))),
    )


def _validate_inputs[Id: ImageId](captions: Mapping[Id, str], references: Mapping[Id, Sequence[str]]) -> None:
    if not captions:
        raise UserError("There are no captions to score: `captions` is empty.")
    if missing_ids := [image_id for image_id in captions if not references.get(image_id)]:
        raise UserError(
            f"{len(missing_ids)} of {len(captions)} captioned images have no references, such as {missing_ids[0]!r}. "
            f"The first reference id is {next(iter(references), None)!r}. Check that both are of the same split."
        )
    for image_id, caption in captions.items():
        if isinstance(references[image_id], str) or not isinstance(caption, str):
            raise UserError(f"Image {image_id!r} needs one caption, as a string, and a list of references.")
        if max(len(caption), *map(len, references[image_id])) > MAX_CAPTION_CHARACTERS:
            raise UserError(f"Image {image_id!r} has a caption of more than {MAX_CAPTION_CHARACTERS:,} characters.")


def _generate_warnings(captions: Sequence[Sequence[str]], reference_image_count: int) -> Iterator[str]:
    if len(captions) < MIN_RELIABLE_IMAGE_COUNT:
        yield (
            "CIDEr is unreliable on few images: it weights n-grams by their document frequency in the scored images. "
            f"With one image it is always 0. Score at least {MIN_RELIABLE_IMAGE_COUNT} together, not {len(captions)}."
        )
    if len(captions) < reference_image_count:
        yield (
            f"Only {len(captions):,} of the {reference_image_count:,} images with references were scored. CIDEr's "
            "document frequencies depend on that subset, so compare it only with scores on the same images."
        )
    if empty_count := sum(not tokens for tokens in captions):
        yield f"{empty_count:,} of {len(captions):,} captions contain no words."


@dataclass(frozen=True)
class Difference:
    """One score of a system minus a baseline's, with a 95% interval and a two-sided p-value."""

    baseline: float
    difference: float
    interval: tuple[float, float]
    p: float


def compare(scores: Scores, baseline: Scores) -> dict[str, Difference]:
    """Return a paired bootstrap of each score in both `scores` and `baseline`, which must have the same images."""
    if unpaired_ids := set(scores.image_ids) ^ set(baseline.image_ids):
        raise UserError(
            f"A paired comparison needs the same images in the results and the baseline, but {len(unpaired_ids)} "
            f"are in only one of them, such as {min(unpaired_ids, key=str)!r}."
        )
    differences = {}
    for name in filter(baseline.values.__contains__, scores.values):
        resampled = scores.resampled[name] - baseline.resampled[name]
        tail_count = int(min((resampled <= 0).sum(), (resampled >= 0).sum()))
        differences[name] = Difference(
            baseline=baseline.values[name],
            difference=scores.values[name] - baseline.values[name],
            interval=compute_interval(resampled),
            p=min(1.0, 2 * (tail_count + 1) / (len(resampled) + 1)),
        )
    return differences
