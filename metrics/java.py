"""METEOR and SPICE from pycocoevalcap's jars, in a subprocess with a timeout."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .bootstrap import SufficientStatistics

STARTUP_TIMEOUT_SECONDS = {"METEOR": 120.0, "SPICE": 1800.0}  # SPICE downloads CoreNLP on first use
TIMEOUT_SECONDS_PER_IMAGE = {"METEOR": 0.05, "SPICE": 1.0}
# The jars' number formatting, number parsing and text decoding depend on the locale.
_JAVA_OPTIONS = "-Duser.language=en -Duser.country=US -Dfile.encoding=UTF-8"
# Meteor 1.5's English parameters; the weights are for exact, stem, synonym and paraphrase matches.
_ALPHA, _BETA, _GAMMA, _DELTA, _WEIGHTS = 0.85, 0.2, 0.6, 0.75, (1.0, 0.6, 0.8, 0.6)


class ScorerUnavailableError(Exception):
    """A Java scorer returned no score. The message is the cause."""


def compute_java_score(
    name: str, captions: Sequence[Sequence[str]], references: Sequence[Sequence[Sequence[str]]]
) -> tuple[float, SufficientStatistics]:
    """Return the jar's corpus score and its statistics for tokenized `captions`. `name` is "METEOR" or "SPICE"."""
    if not shutil.which("java"):
        raise ScorerUnavailableError(f"{name} needs Java, and there is no `java` on PATH")
    request = {
        "name": name,
        "captions": [" ".join(caption) for caption in captions],
        "references": [[" ".join(reference) for reference in group] for group in references],
    }
    response = _run_worker(request, STARTUP_TIMEOUT_SECONDS[name] + TIMEOUT_SECONDS_PER_IMAGE[name] * len(captions))
    if not np.isfinite(response["score"]):
        raise ScorerUnavailableError(f"pycocoevalcap returned the non-finite score {response['score']}")
    to_statistics = _reduce_meteor_counts if name == "METEOR" else SufficientStatistics.from_image_scores
    return response["score"], to_statistics(np.array(response["statistics"], float))


def _run_worker(request: dict[str, Any], timeout: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="duelcap-") as directory:
        request_path, response_path, log_path = (Path(directory, name) for name in ("request", "response", "log"))
        request_path.write_text(json.dumps(request))
        with log_path.open("wb") as log_file:
            worker = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("java_worker.py"), request_path, response_path],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                env={**os.environ, "JAVA_TOOL_OPTIONS": f"{os.environ.get('JAVA_TOOL_OPTIONS', '')} {_JAVA_OPTIONS}"},
                start_new_session=True,
            )
        try:
            worker.wait(timeout)
        except subprocess.TimeoutExpired:
            raise ScorerUnavailableError(f"the subprocess did not finish within {timeout:.0f} s") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)  # the process group includes the JVM
            worker.wait()
        if worker.returncode:
            lines = log_path.read_text(errors="replace").strip().splitlines() or [f"exit status {worker.returncode}"]
            raise ScorerUnavailableError(f"pycocoevalcap failed ({lines[-1][:200]})")
        return json.loads(response_path.read_text())


def _reduce_meteor_counts(counts: np.ndarray) -> SufficientStatistics:
    """Reduce the jar's `counts` [images, 23] to the six sums from which the bootstrap recomputes METEOR.

    The counts are (caption, reference) pairs: lengths, function words, then content-word and function-word
    matches for each of four matchers. The last three are the chunk count and the pair of aligned word counts.
    """
    lengths, function_words, aligned = counts[:, :2], counts[:, 2:4], counts[:, 21:]
    matches = np.einsum("imks,m,k->is", counts[:, 4:20].reshape(-1, 4, 2, 2), _WEIGHTS, (_DELTA, 1 - _DELTA))
    weighted_lengths = _DELTA * (lengths - function_words) + (1 - _DELTA) * function_words
    is_exact_match = (aligned == lengths).all(1) & (counts[:, 20] == 1)
    chunks = np.where(is_exact_match, 0, counts[:, 20])
    return SufficientStatistics(np.column_stack([matches, weighted_lengths, chunks, aligned.mean(1)]), _compute_meteor)


def _compute_meteor(sums: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        precision, recall = sums[..., 0] / sums[..., 2], sums[..., 1] / sums[..., 3]
        f_mean = 1 / ((1 - _ALPHA) / precision + _ALPHA / recall)
        return np.nan_to_num(f_mean * (1 - _GAMMA * (sums[..., 4] / sums[..., 5]) ** _BETA))
