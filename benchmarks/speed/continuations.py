"""Time Monte Carlo continuations against SeqGAN's algorithm, which decodes each prefix from the start, in float32.

RUN is a trained run, such as one of `scgan`. Both algorithms complete every prefix of the same 32 sampled captions.
"""

import time
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch

from duelcap.actors.monte_carlo import sample_continuations
from duelcap.corpus.vocabulary import END, PAD, START
from duelcap.ops.functional import sample_tokens
from duelcap.ops.ragged import RaggedIndex
from duelcap.storage.run import Run
from duelcap.storage.saved_model import SavedModel
from duelcap.training.profiling import Profiler, measure_seconds


def decode_each_prefix(context, captions, count):
    """Decode once for each prefix length, until all rows have ended. Uses duelcap's kernels and one image encoding."""
    rows = RaggedIndex.create_uniform(context.image_count, count, context.device)
    prefixes = captions.repeat_interleave(count, 0).to(context.device)
    for prefix_length in range(1, int((captions != PAD).sum(1).max())):
        token_ids, state = torch.full_like(rows.image_indices, START), context.init_state(rows)
        has_ended = torch.zeros_like(token_ids, dtype=torch.bool)
        for t in range(captions.shape[1]):
            probabilities, (_, state, _) = context.decode_step(rows, token_ids, state)
            columns = sample_tokens(probabilities, None, torch.rand(len(token_ids), device=context.device))
            token_ids = prefixes[:, t] if t < prefix_length else context.get_token_ids(rows.image_indices, columns)
            has_ended |= token_ids == END
            if has_ended.all():
                break


@click.command(help=__doc__)
@click.argument("run_path", metavar="RUN", type=click.Path(exists=True, path_type=Path))
@click.option("--count", default=16, help="Continuations of each prefix.")
@torch.no_grad()
def main(run_path, count):
    run, weights = Run(run_path), SavedModel(run_path).tensors
    optimized, baseline = (
        Profiler(run.recipe.model_copy(update={"precision": precision}), run.open_corpus(), weights, 32)
        for precision in ("auto", "fp32")
    )
    image_ids, rollout = optimized.run_rollout()
    captions, rng = torch.from_numpy(rollout.tokens[:, :1]).long(), np.random.default_rng(0)
    print(f"{rollout.metrics['length']:.1f} words per caption, N = {count}")
    for temperature in sorted({run.recipe.rl.temperature, 1}):
        context, baseline_context = (
            profiler.models.generator.encode_images(profiler.loader.load_images(image_ids), temperature)
            for profiler in (optimized, baseline)
        )
        arguments = context.generator, context, captions, count, rng, context.device
        seconds = measure_seconds(partial(sample_continuations, *arguments), 1)
        decode_each_prefix(baseline_context, captions[:, 0, :3], count)  # compiles the float32 kernels
        start_time = time.perf_counter()
        decode_each_prefix(baseline_context, captions[:, 0], count)
        baseline_seconds = time.perf_counter() - start_time
        speedup = baseline_seconds / seconds
        print(f"temperature {temperature}: {seconds:.3f} s against {baseline_seconds:.2f} s, {speedup:.1f}x")


if __name__ == "__main__":
    main()
