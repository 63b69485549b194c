"""Time whole updates, beam search and CIDEr-D at the two model shapes of docs/speed.md.

Features are random. Caption length determines the cost, so the model is first trained briefly on the captions: those
of --captions, or synthetic ones with a similar length distribution. WORK_DIRECTORY caches the corpus and the weights.
"""

import json
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch

from duelcap.configs.recipes import load_recipe
from duelcap.corpus.build.pipeline import prepare_corpus
from duelcap.corpus.readers.captions import read_captions
from duelcap.corpus.readers.columns import ReaderOptions
from duelcap.corpus.readers.records import SkipReport
from duelcap.corpus.store import Corpus
from duelcap.corpus.vocabulary import END
from duelcap.formats import MODEL_FORMAT
from duelcap.learner.objectives import TrainingBatch
from duelcap.ops.linear import PackedLinear
from duelcap.storage.checkpoints import load_tensors, save_tensors
from duelcap.training.profiling import Profiler, measure_phases, measure_seconds


class Shape(NamedTuple):
    region_count: int
    feature_dim: int
    hidden_size: int  # of the LSTMs and the embedding
    word_count: int
    mean_length: float
    max_length: int


SHAPES = {"reference": Shape(36, 2048, 1000, 9487, 10.5, 16), "flickr8k": Shape(49, 768, 512, 2270, 10.8, 20)}
SYNTHETIC_IMAGE_COUNT, TRAINING_UPDATE_COUNT, FLOP_UPDATE_COUNT = 1000, 150, 3
PEER_SETTINGS = (  # the same computation as ImageCaptioning.pytorch
    "generator={feature_dropout: 0, dropout: 0.5}",
    "mle={smoothing: 0, rate: 1.5e-3}",
    "rl={temperature: 1, baseline: greedy, average: 0}",
    "decoding.length_penalty=0",
)


def generate_captions(shape, rng):
    """Sample words independently from a Zipf distribution, so captions share fewer prefixes than real ones do."""
    weights = 1 / np.arange(1, shape.word_count + 1)
    lengths = 7 + rng.negative_binomial(4, 4 / (shape.mean_length - 3), 5 * SYNTHETIC_IMAGE_COUNT)
    word_ids = rng.choice(shape.word_count, lengths.sum(), p=weights / weights.sum())
    captions = [" ".join(f"w{word_id}" for word_id in part) for part in np.split(word_ids, lengths.cumsum()[:-1])]
    return [captions[start : start + 5] for start in range(0, len(captions), 5)]


def build_corpus(directory, shape, caption_path):
    if not (directory / "corpus").exists():
        rng, feature_directory = np.random.default_rng(0), directory / "random_att"
        records = read_captions(caption_path, ReaderOptions(), SkipReport()) if caption_path else []
        groups = [record.texts[:5] for record in records] or generate_captions(shape, rng)
        feature_directory.mkdir(parents=True, exist_ok=True)
        for index in range(len(groups)):
            features = rng.random((shape.region_count, shape.feature_dim), np.float32).astype(np.float16)
            np.savez(feature_directory / f"{index}.npz", feat=features)
        rows = [json.dumps({"file_name": f"{index}.jpg", "text": texts}) for index, texts in enumerate(groups)]
        (directory / "metadata.jsonl").write_text("\n".join(rows))
        prepare_corpus(directory / "metadata.jsonl", directory / "corpus", feature_directory, None)
    corpus, vocab_size = Corpus(directory / "corpus"), shape.word_count + END + 1
    # The output layer has `vocab_size` tokens, however many words the captions contain.
    corpus.vocabulary.words += [f"unused{index}" for index in range(vocab_size - len(corpus.vocabulary))]
    corpus.vocabulary.output_vocab_size = vocab_size
    return corpus


def build_profiler(work_directory, shape_name, caption_path=None, recipe_name="scst", batch_size=32, overrides=()):
    shape, weights_path = SHAPES[shape_name], work_directory / shape_name / f"{recipe_name}.safetensors"
    corpus = build_corpus(weights_path.parent, shape, caption_path)
    sizes = [f"generator.{key}={shape.hidden_size}" for key in ("width", "embedding")]
    recipe = load_recipe(recipe_name, "small", [*sizes, f"max_length={shape.max_length}", *PEER_SETTINGS, *overrides])
    if not weights_path.exists():
        profiler = Profiler(recipe, corpus, {}, 32)
        profiler.learner.begin_stage("mle", reset_state=True)
        for step in range(TRAINING_UPDATE_COUNT):
            lr_multiplier = min((step + 1) / 10, 1, 3 * (1 - step / TRAINING_UPDATE_COUNT))
            profiler.learner.update_models(TrainingBatch(profiler.sample_images(32), None, step), lr_multiplier)
        save_tensors(weights_path, profiler.learner.get_weights(), {}, MODEL_FORMAT)
    return Profiler(recipe, corpus, load_tensors(weights_path, MODEL_FORMAT)[0], batch_size)


def measure_flops_utilization(profiler, metrics):
    """Return the FLOP rate of an update's matrix products, as a fraction of the rate of one large product."""
    from torch.utils.flop_counter import FlopCounterMode  # imports Triton, which memory.py would count

    matrix = torch.randn(4096, 4096).to(profiler.models.dtype)
    layer = PackedLinear(matrix, None, pack=True)
    peak_flops = 2 * 4096**3 / measure_seconds(lambda: layer(matrix), 1)
    utilization = {"matrix_gflops": peak_flops / 1e9}
    formulas = {torch.ops.mkldnn._linear_pointwise: lambda x, weight, *_, **__: 2 * x[0] * x[1] * weight[0]}
    for stage, run_update in (("mle", profiler.run_mle), ("rl", profiler.run_rl)):
        run_update()
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            for _ in range(FLOP_UPDATE_COUNT):
                run_update()
        flop_per_image = counter.get_total_flops() / FLOP_UPDATE_COUNT / profiler.batch_size
        utilization[f"{stage}_gflop_per_image"] = flop_per_image / 1e9
        utilization[f"{stage}_matrix_share"] = flop_per_image * metrics[f"{stage}_images_per_second"] / peak_flops
    return utilization


@click.command(help=__doc__)
@click.argument("work_directory", type=click.Path(path_type=Path))
@click.option("--shape", "shape_names", type=click.Choice(list(SHAPES)), multiple=True, default=list(SHAPES))
@click.option("--captions", "caption_path", type=click.Path(exists=True, path_type=Path))
@click.option("--recipe", default="scst")
@click.option("--batch-size", "batch_sizes", type=int, multiple=True, default=[32])
@click.option("--set", "overrides", multiple=True)
@click.option("--seconds", "min_seconds", default=2.0, help="Minimum measurement time for each phase.")
def main(work_directory, shape_names, caption_path, recipe, batch_sizes, overrides, min_seconds):
    for shape in shape_names:
        for batch_size in batch_sizes:
            profiler = build_profiler(work_directory, shape, caption_path, recipe, batch_size, overrides)
            metrics = measure_phases(profiler, min_seconds)
            if not torch.cuda.is_available():  # FlopCounterMode does not see the operations of a CUDA graph replay
                metrics |= measure_flops_utilization(profiler, metrics)
            rounded = {key: round(value, 4) if isinstance(value, float) else value for key, value in metrics.items()}
            print(json.dumps({"shape": shape, "recipe": recipe, "torch": torch.__version__, **rounded}), flush=True)


if __name__ == "__main__":
    main()
