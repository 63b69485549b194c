"""Scores the learner's snapshots, and keeps the best. The learner never waits for it."""

import math
from typing import Any

import numpy as np
import torch

from ..corpus.vocabulary import PAD
from ..envs.reward import Reward
from ..formats import MODEL_FORMAT, read_tensor_header
from ..hardware import get_default_device
from ..inference.generation import generate_corpus_tokens, select_batch_size
from ..metrics.diversity import has_bad_ending
from ..metrics.scores import References
from ..metrics.tokenizer import tokenize
from ..models.batch import BatchLoader
from ..models.model_set import ModelSet
from ..models.reward_models import DualEncoder
from ..models.token_bridge import TokenBridge
from ..monitor.log import MetricsLog
from ..ops.device import move_to_device
from ..storage.checkpoints import save_tensors
from ..storage.run import Run
from ..storage.saved_model import SavedModel
from .selection import describe_criterion, select_validation_reward

SAMPLE_COUNT = 6
MAX_MATCH_IMAGES = 1000


class Validator:
    def __init__(self, run: Run) -> None:
        self.run, self.corpus, self.beam = run, run.open_corpus(), run.recipe.decoding.beam
        self.models = ModelSet.for_corpus(run.recipe, self.corpus, get_default_device())
        self.loader = BatchLoader(self.corpus, run.recipe, self.models.device)
        self.ids = self.corpus.splits.get("val", self.corpus.splits["train"])[: run.recipe.validation_images]
        self.references = References([self.corpus.texts(image) for image in self.ids])
        self.criterion = describe_criterion(run, len(self.ids))
        bridge = TokenBridge(self.models.generator.tokenizer, self.corpus)
        self.reward = Reward(bridge, select_validation_reward(run.recipe), run.recipe.reward_arguments, {})
        # One batch now, so that an out-of-memory error occurs at the start.
        generate_corpus_tokens(
            self.models, self.loader, self.ids[: select_batch_size(self.models.device, self.beam)], self.beam
        )

    def validate_next_snapshot(self) -> bool:
        """Score the oldest queued snapshot. Return False if there is none."""
        if not (snapshots := self.run.list_snapshots()):
            return False
        best_score = self._get_best_score()
        model = SavedModel(snapshots[0])
        row = self._score_model(model)
        for name in model.module_names:
            if isinstance(reward_model := self.models.modules[name], DualEncoder):
                row[f"val/match/{name}"] = self._compute_match_accuracy(reward_model)
        score = row[self.criterion["metric"]]
        # A tie goes to the later weights: after warm-up the same generator comes with trained reward models.
        if score >= best_score:
            self._save_best(model, row)
        row["selection"] = {
            "metric": self.criterion["metric"],
            "is_selected": score >= best_score,
            "is_improvement": score > best_score,
        }
        MetricsLog(self.run.path).append_row(model.metadata["stage"], model.metadata["step"], row)
        snapshots[0].unlink()
        return True

    def _get_best_score(self) -> float:
        """Return the best weights' score by today's criterion, measuring it again if the criterion has changed."""
        if not (path := self.run.get_model_path("best")).exists():
            return -math.inf
        metadata = read_tensor_header(path, MODEL_FORMAT)
        if metadata.get("criterion") != self.criterion:
            model = SavedModel(path)
            self._save_best(model, metadata := self._score_model(model))
        return metadata[self.criterion["metric"]]

    def _save_best(self, model: SavedModel, row: dict[str, Any]) -> None:
        header = {key: row[key] for key in ("val/CIDEr", "val/reward", "samples")} | {"criterion": self.criterion}
        save_tensors(self.run.get_model_path("best"), model.tensors, model.metadata | header, MODEL_FORMAT)

    def _score_model(self, model: SavedModel) -> dict[str, Any]:
        model.load_into(self.models)
        tokens = generate_corpus_tokens(self.models, self.loader, self.ids, self.beam)
        captions = [self.models.generator.tokenizer.decode(row) for row in tokens.tolist()]
        rewards, terms = self.reward(self.ids, tokens)
        words = [tokenize(caption) for caption in captions]
        samples = [
            {
                "image_id": self.corpus.get_image_id(image),
                "picture": (picture := self.corpus.picture(image)) and str(picture.resolve()),
                "caption": caption,
                "reference": self.corpus.texts(image)[0],
            }
            for image, caption in zip(self.ids[:SAMPLE_COUNT], captions)
        ]
        return {
            "val/CIDEr": float(self.references.cider(captions).mean()),
            "val/reward": float(rewards.mean()),
            **{f"val/reward/{name}": float(values.mean()) for name, values in terms.items()},
            "val/length": float(np.mean([len(caption) for caption in words])),
            "val/bad_endings": float(np.mean([has_bad_ending(caption) for caption in words])),
            "samples": samples,
        }

    @torch.no_grad()
    def _compute_match_accuracy(self, model: DualEncoder) -> float:
        """Return how often an image's own reference outscores another image's, over all pairs. Ties count half."""
        ids, device = self.ids[:MAX_MATCH_IMAGES], self.models.device
        references = self.corpus.load_references(ids, self.run.recipe.max_length, self.run.recipe.references)
        image_indices, reference_indices = np.nonzero(references[..., 0] != PAD)
        captions = torch.cat(
            [
                model.eval().embed_captions(part)
                for part in move_to_device(references[image_indices, reference_indices], device).split(1024)
            ]
        )
        scores = (model.embed_images(move_to_device(self.corpus.pooled(ids), device)) @ captions.T).cpu().numpy()
        accuracies = []
        for image, row in enumerate(scores if len(ids) > 1 else ()):
            accuracies.append(np.sign(row[image_indices == image, None] - row[image_indices != image]).mean() / 2 + 0.5)
        return float(np.mean(accuracies or [0.5]))
