"""Streams the files that `caption` was given through a `Captioner`, a batch at a time."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import cast

import numpy as np
import torch
from tqdm import tqdm

from ..allocator import configure_allocator
from ..corpus.feature_files import read_features
from ..corpus.features import Features
from ..corpus.vision.image_io import find_images, open_image
from ..errors import UserError
from ..models.batch import ImageBatch
from ..models.generator import Generator
from .captioner import Captioner


def _build_display_names(paths: Sequence[Path]) -> dict[Path, str]:
    """Return each file's name or, where names collide, its path below the common parent directory."""
    absolute = {path: Path(os.path.abspath(path)) for path in paths}  # noqa: PTH100 (a link keeps its own name)
    name_counts, root = Counter(path.name for path in absolute), os.path.commonpath(list(absolute.values()))
    return {
        path: path.name if name_counts[path.name] == 1 else os.path.relpath(absolute_path, root)
        for path, absolute_path in absolute.items()
    }


def caption_image_files(
    captioner: Captioner, input_paths: Sequence[Path], beam: int | None, rerank: bool, attention_directory: Path | None,
    failures: list[str],
) -> Iterator[tuple[str | int, str]]:  # fmt: skip
    """Yield each image's name and caption. An unreadable image is appended to `failures` and skipped."""
    assert captioner.encoder  # a model without one raises before any file is read
    generator = captioner.models.generator
    if attention_directory and not isinstance(generator, Generator):
        raise UserError(f"--attention needs a subclass of Generator, which {type(generator).__name__} is not.")
    if not (paths := find_images(input_paths)):
        raise UserError(f"There are no images in {', '.join(map(str, input_paths))}.")
    names = _build_display_names(paths)
    configure_allocator()

    def load_image(path: Path) -> list[np.ndarray] | None:
        try:
            return captioner.load_image(path)
        except UserError as error:
            failures.append(str(error))
            return None

    with (
        ThreadPoolExecutor(torch.get_num_threads()) as executor,
        tqdm(total=len(names), delay=3, disable=None) as progress_bar,
    ):
        for batch in batched(names, captioner.select_batch_size(beam)):
            readable = {path: resized for path, resized in zip(batch, executor.map(load_image, batch)) if resized}
            progress_bar.update(len(batch))
            if not readable:
                continue
            images, tokens = captioner.generate_tokens(captioner.encode_images(list(readable.values())), beam, rerank)
            for index, path in enumerate(readable):
                if attention_directory:
                    from .attention_maps import save_attention_map  # matplotlib is slow to import

                    image = ImageBatch._make(part if part is None else part[index : index + 1] for part in images)
                    output_path = attention_directory / f"{names[path]}.attention.png"
                    save_attention_map(output_path, open_image(path), cast(Generator, generator), image, tokens[index])
                yield names[path], captioner.tokenizer.decode(tokens[index].tolist())


def caption_feature_file(
    captioner: Captioner, path: Path, beam: int | None, rerank: bool
) -> Iterator[tuple[str | int, str]]:
    if captioner.takes_pictures:
        raise UserError(
            f"This model computes its features with {captioner.model.metadata['features']['origin']}: pass images."
        )
    for batch in batched(read_features(path), captioner.select_batch_size(beam)):
        ids, features = zip(*batch)
        yield from zip(ids, captioner.caption_features(Features.concatenate(features), beam, rerank))
