"""ROUGE-L (Lin 2004) as pycocoevalcap computes it."""

from collections.abc import Sequence

BETA = 1.2


def compute_rouge_l(candidate: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Return the F-measure of the maximum precision and maximum recall of the longest common subsequence."""
    if not candidate:
        return float(not all(references))  # pycocoevalcap splits an empty caption into one empty token
    position_masks: dict[str, int] = {}
    for position, token in enumerate(candidate):
        position_masks[token] = position_masks.get(token, 0) | 1 << position
    full_mask = (1 << len(candidate)) - 1
    max_lcs_length, recall = 0, 0.0
    for reference in references:
        # Bit-parallel LCS (Hyyrö 2004): `row` is one row of the DP table, and each zero bit is a common token.
        row = full_mask
        for token in reference:
            if token in position_masks:
                matches = row & position_masks[token]
                row = (row + matches) | (row - matches)
        if lcs_length := (~row & full_mask).bit_count():
            max_lcs_length, recall = max(max_lcs_length, lcs_length), max(recall, lcs_length / len(reference))
    precision = max_lcs_length / len(candidate)
    return (1 + BETA**2) * precision * recall / (recall + BETA**2 * precision) if max_lcs_length else 0.0
