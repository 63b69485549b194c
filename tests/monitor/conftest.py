import json
import math
import random
import shutil

import pytest
from PIL import Image

from duelcap.monitor.log import MetricsLog


class FakeRun:
    """A run directory with the log format of training and values that the test specifies."""

    def __init__(self, path, stages=(("mle", 100), ("warmup", 20), ("rl", 400))):
        path.mkdir(parents=True)
        (path / "run.json").write_text(json.dumps({"format": 1, "recipe": {"name": "idgan", "size": "tiny"}}))
        self.path, self.stages, self.log = path, dict(stages), MetricsLog(path)
        self.rng, self.best_cider = random.Random(path.name), -math.inf
        self.image_path = path / "image.png"
        Image.new("RGB", (640, 480), "red").save(self.image_path)

    def get_global_step(self, stage, stage_step):
        return sum(list(self.stages.values())[: list(self.stages).index(stage)]) + stage_step

    def log_training(self, stage, stage_step, values=None):
        row = {"stage_step": stage_step, "stage_steps": self.stages[stage], "epoch": 0, "seconds": 2.0}
        row |= {"images_per_second": 160 + self.rng.gauss(0, 5)}
        if stage == "rl":
            reward = 2 - math.exp(-stage_step / 150) + self.rng.gauss(0, 0.03)
            row |= {"reward/sampled": reward, "reward/greedy": reward + 0.2, "reward/cider": reward - 0.4}
            row |= {"reward/ranker": 0.4, "accuracy/classifier": 0.8, "entropy": 1.0, "length": 10.0}
            row |= {"advantage/zero_share": 0.1, "lag": 1.5, "lag_max": 3}
            row |= {"actor/0/images_per_second": 170.0, "wait/actor": 0.3, "wait/learner": 0.1}
        else:
            row |= {"loss/generator": 1 + 3 * math.exp(-stage_step / 20)}
        self.log.append_row(stage, self.get_global_step(stage, stage_step), row | (values or {}))

    def log_validation(self, stage, stage_step, cider, caption="a red square", **sample):
        sample = {"image_id": 7, "picture": str(self.image_path), "reference": "a square, red"} | sample
        values = {"val/CIDEr": cider, "val/length": 9.0, "samples": [sample | {"caption": caption}]}
        selection = {
            "metric": "val/CIDEr",
            "is_selected": cider >= self.best_cider,
            "is_improvement": cider > self.best_cider,
        }
        self.best_cider = max(self.best_cider, cider)
        self.log.append_row(stage, self.get_global_step(stage, stage_step), values | {"selection": selection})

    def log_all_stages(self):
        for stage, step_count in self.stages.items():
            for stage_step in range(10, step_count + 1, 10):
                self.log_training(stage, stage_step)
                if stage_step % 50 == 0:
                    cider = 0.5 + self.get_global_step(stage, stage_step) / 1000
                    self.log_validation(stage, stage_step, cider, f"caption of {stage}")
        return self


@pytest.fixture
def make_fake_run(tmp_path):
    return lambda name="run", **options: FakeRun(tmp_path / name, **options)


@pytest.fixture
def fake_run(make_fake_run):
    return make_fake_run()


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    # Only localhost resolves, so the browser's background requests cannot reach another host.
    arguments = [
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)


@pytest.fixture
def page(browser):
    """A browser page that records `requested_urls` and `script_errors`."""
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        page.requested_urls, page.script_errors = [], []
        context.on("request", lambda request: page.requested_urls.append(request.url))
        page.on("pageerror", lambda error: page.script_errors.append(str(error)))
        yield page
