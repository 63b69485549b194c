"""Format 1 files reproduce their recorded captions and metrics. Unknown versions and tensors are rejected."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from duelcap import Captioner, UserError
from duelcap.formats import StoredFormat
from duelcap.inference.evaluation import evaluate_run
from duelcap.monitor.log import read_last_training_row
from duelcap.training.local import train_locally
from duelcap.training.run_setup import open_run

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
IMAGES = [FIXTURES / "corpus" / "scenes" / f"scene-{index:04}.png" for index in range(28, 36)]


def copy_run(generator, directory):
    shutil.copytree(FIXTURES / generator / "run", directory / "run")
    shutil.copytree(FIXTURES / "corpus", directory / "run" / "scenes")
    return directory / "run"


def resume_run(path):
    run = open_run(path, None, None, None, [])
    assert train_locally(run, lambda: False)
    return run


def rewrite_tensors(path, transform):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(transform({key: tensor.clone() for key, tensor in load_file(path).items()}), path, metadata)


@pytest.mark.parametrize("generator", EXPECTED)
def test_format_1_export_reproduces_captions(generator):
    captioner = Captioner.load(FIXTURES / generator / "export", device="cpu")
    assert captioner.caption(IMAGES) == EXPECTED[generator]["captions"]["best"]
    if "reranked" in EXPECTED[generator]:
        assert captioner.caption(IMAGES, rerank=True) == EXPECTED[generator]["reranked"]


@pytest.mark.parametrize("generator", EXPECTED)
def test_format_1_run_reproduces_captions(generator, tmp_path):
    path = copy_run(generator, tmp_path)
    for checkpoint, expected in EXPECTED[generator]["captions"].items():
        assert Captioner.load(path, checkpoint, "cpu").caption(IMAGES) == expected
    Captioner.load(path).export(tmp_path / "export", include_training_captions=True)
    assert Captioner.load(tmp_path / "export", device="cpu").caption(IMAGES) == EXPECTED[generator]["captions"]["best"]
    assert len(evaluate_run(path, "val", "last", None, False, meteor=False)[0].image_ids) == 4


@pytest.mark.parametrize("generator", EXPECTED)
def test_format_1_run_resumes_to_the_same_result(generator, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    path, expected = copy_run(generator, tmp_path), EXPECTED[generator]["resumed"]
    assert open_run(path, None, None, None, []).step == EXPECTED[generator]["step"]
    assert resume_run(path).step == expected["step"]
    assert Captioner.load(path, "last").caption(IMAGES) == expected["captions"]
    assert {key: read_last_training_row(path)[key] for key in expected["metrics"]} == pytest.approx(
        expected["metrics"], rel=1e-2
    )


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda tensors: {key.replace("generator.", "policy."): value for key, value in tensors.items()}, "missing"),
        (lambda tensors: {key: value for key, value in tensors.items() if "selector" not in key}, "missing"),
        (lambda tensors: tensors | {"critic.weight": tensors["generator.output_bias"].clone()}, "1 unknown"),
        (lambda tensors: tensors | {"generator.output_bias": tensors["generator.output_bias"][:1]}, "1 misshapen"),
    ],
)
def test_mismatched_tensors_are_rejected(tmp_path, transform, message):
    path = copy_run("updown", tmp_path)
    rewrite_tensors(path / "checkpoint.safetensors", transform)
    rewrite_tensors(path / "models" / "last.safetensors", transform)
    with pytest.raises(UserError, match=rf"checkpoint\.safetensors do not match.*{message}"):
        resume_run(path)
    with pytest.raises(UserError, match=rf"last\.safetensors do not match.*{message}"):
        Captioner.load(path, "last")


def test_format_1_checkpoint_with_diverged_weights_is_not_resumed(tmp_path):
    path = copy_run("glra", tmp_path)
    rewrite_tensors(
        path / "checkpoint.safetensors", lambda tensors: {key: value * 10**4 for key, value in tensors.items()}
    )
    with pytest.raises(UserError, match=r"diverged weights.*start_from="):
        resume_run(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 99}, "model format 99.*Upgrade duelcap"),
        ({"format": 0}, "damaged"),
        ({"format": "1"}, "damaged"),
        ({"tokenizer": "duelcap-future-9"}, "duelcap-future-9.*Upgrade"),
    ],
)
def test_unknown_version_is_rejected(tmp_path, changes, message):
    metadata_path = shutil.copytree(FIXTURES / "glra" / "export", tmp_path / "export") / "model.json"
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        Captioner.load(metadata_path.parent)


@pytest.mark.parametrize(("version", "expected"), [(1, "ab"), (2, "b"), (3, "")])
def test_migrations_run_in_order_from_the_stored_version(version, expected):
    migrations = [lambda header, step=step: header | {"applied": header["applied"] + step} for step in "ab"]
    header = StoredFormat("sample", tuple(migrations)).migrate_header({"format": version, "applied": ""}, Path())
    assert header == {"format": 3, "applied": expected}
