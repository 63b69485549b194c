"""Time `score` against pycocoevalcap as whole processes, and CIDEr-D as a reward.

RESULTS and REFERENCES are JSON files in COCO's formats. Requires Java.
"""

import json
import resource
import subprocess
import sys
import time
from collections import defaultdict
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import median

import click
import numpy as np

from duelcap.metrics.cider import CiderD
from duelcap.metrics.tokenizer import tokenize
from tests.support.run_process import CLI_PATH

PEER_SCRIPT = """
import json, sys
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

captions = {row["image_id"]: [row] for row in json.load(open(sys.argv[1]))}
references = {image: [] for image in captions}
for row in json.load(open(sys.argv[2]))["annotations"]:
    references.get(row["image_id"], []).append(row)
pair = PTBTokenizer().tokenize(references), PTBTokenizer().tokenize(captions)
scores = {f"Bleu_{n}": value for n, value in enumerate(Bleu(4).compute_score(*pair, verbose=0)[0], 1)}
scores |= {"ROUGE_L": Rouge().compute_score(*pair)[0], "CIDEr": Cider().compute_score(*pair)[0]}
print(json.dumps(scores))
"""
BATCH_SIZE, CAPTIONS_PER_IMAGE, MAX_LENGTH = 32, 6, 20


def compare_scorers(results: Path, references: Path, round_count: int) -> None:
    commands = {
        "duelcap": [CLI_PATH, "score", results, "--references", references, "--no-meteor", "--json"],
        "pycocoevalcap": ["-c", PEER_SCRIPT, results, references],
    }
    durations, scores = defaultdict(list), {}
    for _ in range(round_count):
        for name, command in commands.items():
            start_time = time.perf_counter()
            process = subprocess.run([sys.executable, *command], capture_output=True, check=True)
            durations[name].append(time.perf_counter() - start_time)
            scores[name] = json.loads(process.stdout)
    seconds, peer_seconds = (median(durations[name]) for name in commands)
    max_difference = max(abs(scores["duelcap"][name] - value) for name, value in scores["pycocoevalcap"].items())
    print(
        f"score {seconds:.2f} s, pycocoevalcap {peer_seconds:.2f} s: {peer_seconds / seconds:.1f}x; "
        f"scores differ by {max_difference:.1e}"
    )


def measure_cider_reward(references: Path, image_count: int, batch_count: int) -> None:
    """Repeat the file's images up to `image_count`, with a fifth of the words shuffled in each repetition."""
    word_ids, groups = {}, defaultdict(list)
    for row in json.loads(references.read_bytes())["annotations"]:
        caption = [word_ids.setdefault(word, len(word_ids) + 1) for word in tokenize(row["caption"])]
        groups[row["image_id"]].append(caption)
    images = list(islice(cycle(groups.values()), image_count))
    tokens, offsets = np.fromiter(chain(*chain(*images)), np.int32), np.cumsum([0, *map(len, chain(*images))])
    image_offsets, rng = np.cumsum([0, *map(len, images)]), np.random.default_rng(0)
    shuffle_mask = rng.random(len(tokens)) < 0.2
    shuffle_mask[: sum(map(len, chain(*groups.values())))] = False
    tokens[shuffle_mask] = rng.permutation(tokens[shuffle_mask])
    start_time = time.perf_counter()
    cider = CiderD.build(tokens, offsets, image_offsets)
    build_seconds = time.perf_counter() - start_time

    # A candidate is one of the image's references with a third of its words replaced, like a sampled caption.
    durations, mean_scores = [], []
    for _ in range(batch_count):
        batch = rng.integers(image_count, size=BATCH_SIZE).repeat(CAPTIONS_PER_IMAGE)
        captions = rng.integers(image_offsets[batch], image_offsets[batch + 1])
        indices = offsets[captions, None] + np.arange(MAX_LENGTH)
        sources = np.where(rng.random(indices.shape) < 1 / 3, rng.integers(len(tokens), size=indices.shape), indices)
        candidates = tokens.take(sources, mode="clip") * (indices < offsets[captions + 1, None])
        start_time = time.perf_counter()
        scores = cider.score(batch, candidates)
        durations.append(time.perf_counter() - start_time)
        mean_scores.append(scores.mean())
    table_bytes = sum(array.nbytes for array in cider.arrays().values())
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"CIDEr-D, {image_count:,} images: {len(batch) / median(durations):,.0f} captions per second in batches of "
        f"{len(batch)} (mean score {np.mean(mean_scores):.2f}); tables of {table_bytes / 2**20:.0f} MiB "
        f"built in {build_seconds:.1f} s; peak process memory {peak_kib / 2**10:.0f} MiB"
    )


@click.command(help=__doc__)
@click.argument("results", type=click.Path(exists=True, path_type=Path))
@click.argument("references", type=click.Path(exists=True, path_type=Path))
@click.option("--rounds", "round_count", default=5, help="Alternating runs of each scorer.")
@click.option("--images", "image_counts", multiple=True, default=(6_000, 123_000), help="Sizes of the CIDEr-D tables.")
@click.option("--batches", "batch_count", default=1000)
def main(results: Path, references: Path, round_count: int, image_counts: tuple[int, ...], batch_count: int) -> None:
    compare_scorers(results, references, round_count)
    for image_count in image_counts:
        measure_cider_reward(references, image_count, batch_count)


if __name__ == "__main__":
    main()
