import numpy as np
import pytest

from duelcap.configs.recipes import load_recipe
from duelcap.configs.schedule import plan_stages


@pytest.mark.parametrize(("image_count", "batch_size"), [(1, 32), (33, 32), (100, 7), (64, 32)])
def test_epoch_contains_every_image_once(image_count, batch_size):
    for stage in plan_stages(load_recipe("idgan", "tiny", [f"batch_size={batch_size}"]), image_count):
        for start in range(stage.start, stage.end, stage.steps_per_epoch):
            batches = [stage.get_batch(step) for step in range(start, start + stage.steps_per_epoch)]
            assert sorted(np.concatenate(batches)) == list(range(image_count))
            assert all(0 < len(batch) <= batch_size for batch in batches)
        assert all(0 < stage.compute_lr_multiplier(step) <= 1 for step in range(stage.start, stage.end))
