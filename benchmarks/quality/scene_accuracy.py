"""Print the fraction of a run's captions of the sample scenes in which every statement is true.

RUN was trained without --corpus.
"""

from collections import Counter
from pathlib import Path

import click
import numpy as np

from duelcap import Captioner
from duelcap.corpus.build.scene_facts import count_named_colours, find_caption_errors, get_ground_truth
from duelcap.storage.run import Run


@click.command(help=__doc__)
@click.argument("run", type=click.Path(exists=True, path_type=Path))
@click.option("--split", type=click.Choice(["train", "val", "test"]), default="val", show_default=True)
@click.option("--checkpoint", "checkpoints", multiple=True, default=["mle", "best"], show_default=True)
def main(run, split, checkpoints):
    corpus = Run(run).open_corpus()
    images = corpus.splits[split]
    scenes = [get_ground_truth(corpus.get_image_id(image)) for image in images]
    for checkpoint in checkpoints:
        captions = Captioner.load(run, checkpoint).caption([corpus.picture(image) for image in images])
        errors = [set(find_caption_errors(caption, *scene)) for caption, scene in zip(captions, scenes)]
        colour_counts = np.array([count_named_colours(caption) for caption in captions])
        error_counts = Counter(kind for kinds in errors for kind in kinds)
        accuracy = np.mean([not kinds for kinds in errors])
        print(
            f"{checkpoint}: {accuracy:.1%} of {len(images)} {split} captions are correct; "
            f"{np.mean(colour_counts > 0):.1%} name a colour ({colour_counts.mean():.2f} per caption); "
            f"errors: {dict(error_counts.most_common())}"
        )


if __name__ == "__main__":
    main()
