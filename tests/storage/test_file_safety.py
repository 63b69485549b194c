"""What a run or an export may overwrite, what it leaves behind, and what an export discloses."""

import json
import os
import shutil
import stat
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from duelcap import Captioner, UserError
from duelcap.corpus.build.pipeline import prepare_corpus
from duelcap.formats import MODEL_FORMAT
from duelcap.inference.evaluation import evaluate_run
from duelcap.monitor.report import write_report
from duelcap.storage.checkpoints import load_tensors, save_tensors
from duelcap.training.run_setup import open_run

CAPTIONS = [[f"the dog runs on {word}"] * 2 for word in ["grass"] * 15 + ["secretlawn"] + ["heldoutlawn"] * 4]


@pytest.fixture(scope="module")
def rare_word_corpus(make_corpus):
    return make_corpus(CAPTIONS)


@pytest.fixture(scope="module")
def unguided_run(tmp_path_factory, rare_word_corpus, train_run):
    return train_run(
        tmp_path_factory.mktemp("run"), "idgan", rare_word_corpus, "generator={guidance: 0, copying: false}"
    )


def write_unrelated_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file({"weight": torch.ones(3)}, path)
    else:
        path.write_text('{"format": 1, "owner": "user"}')
    return path.read_bytes()


@pytest.mark.parametrize("name", ["models/last.safetensors", "checkpoint.safetensors", "run.json", "metrics.jsonl"])
def test_training_does_not_overwrite_unrelated_file(tmp_path, rare_word_corpus, train_run, name):
    content = write_unrelated_file(tmp_path / name)
    with pytest.raises(UserError):
        train_run(tmp_path, "scst", rare_word_corpus)
    assert [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()] == [content]


@pytest.mark.parametrize("name", ["model.safetensors", "model.json"])
def test_export_does_not_overwrite_unrelated_file(tmp_path, unguided_run, name):
    content = write_unrelated_file(tmp_path / name)
    with pytest.raises(UserError, match=name):
        Captioner.load(unguided_run.path).export(tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


def test_report_overwrites_only_previous_report(tmp_path, unguided_run):
    content = write_unrelated_file(tmp_path / "index.html")
    with pytest.raises(UserError, match="not a duelcap report"):
        write_report([unguided_run.path], tmp_path / "index.html")
    assert (tmp_path / "index.html").read_bytes() == content
    assert write_report([unguided_run.path], tmp_path / "new.html") == write_report(
        [unguided_run.path], tmp_path / "new.html"
    )


def test_load_rejects_partly_replaced_export(tmp_path, unguided_run):
    Captioner.load(unguided_run.path, "mle").export(tmp_path)
    earlier_metadata = (tmp_path / "model.json").read_bytes()
    Captioner.load(unguided_run.path, "last").export(tmp_path)
    assert Captioner.load(tmp_path).model.metadata["step"] == unguided_run.step
    (tmp_path / "model.json").write_bytes(earlier_metadata)  # the state after a SIGKILL between the two writes
    with pytest.raises(UserError, match="different exports"):
        Captioner.load(tmp_path)


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077])
def test_exported_file_modes_follow_umask(tmp_path, unguided_run, umask):
    previous_umask = os.umask(umask)
    try:
        Captioner.load(unguided_run.path).export(tmp_path)
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o666 & ~umask}


def test_resume_removes_stale_temporary_files(tmp_path, unguided_run):
    path = shutil.copytree(unguided_run.path, tmp_path / "run")
    expected = set(path.rglob("*"))
    for name in (
        ".checkpoint_path.safetensors.partial/.tmpAb12Cd",
        "models/.tmpXy34Zw",
        "models/.best.safetensors.partial",
    ):
        write_unrelated_file(path / name)
    open_run(path, None, None, None, [])
    assert set(path.rglob("*")) == expected


def test_failed_save_preserves_previous_file(tmp_path):
    path = tmp_path / "checkpoint.safetensors"
    save_tensors(path, {"weights": torch.ones(4)}, {"step": 1}, MODEL_FORMAT)
    program = (
        "import pathlib, resource, sys, torch; from duelcap.storage.checkpoints import save_tensors;"
        "from duelcap.formats import MODEL_FORMAT;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999));"
        "save_tensors(pathlib.Path(sys.argv[1]), {'weights': torch.ones(99999)}, {'step': 2}, MODEL_FORMAT)"
    )
    result = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert "Could not write" in result.stderr
    assert load_tensors(path, MODEL_FORMAT)[1]["step"] == 1 and list(tmp_path.iterdir()) == [path]


def test_guided_export_requires_include_training_captions(tmp_path, rare_word_corpus, train_run):
    captioner = Captioner.load(train_run(tmp_path / "run", "idgan", rare_word_corpus).path)
    with pytest.raises(UserError, match="--include-training-captions"):
        captioner.export(tmp_path / "model")
    assert not (tmp_path / "model").exists()
    captioner.export(tmp_path / "model", include_training_captions=True)
    metadata_text = (tmp_path / "model" / "model.json").read_text()
    assert "secretlawn" in metadata_text and "heldoutlawn" not in metadata_text


def test_export_contains_only_output_vocabulary(tmp_path, unguided_run, rare_word_corpus):
    Captioner.load(unguided_run.path).export(tmp_path)
    metadata_text = (tmp_path / "model.json").read_text()
    assert json.loads(metadata_text)["vocabulary"]["words"][4:] == ["dog", "on", "runs", "the", "grass"]
    assert str(tmp_path.parent) not in metadata_text
    assert {key.partition(".")[0] for key in load_file(tmp_path / "model.safetensors")} == {"generator", "selector"}
    captioner, features = (
        Captioner.load(tmp_path),
        rare_word_corpus.load_features(rare_word_corpus.splits["val"], "regions"),
    )
    assert captioner.caption_features(features) == Captioner.load(unguided_run.path).caption_features(features)
    assert len(captioner.caption_features(features, rerank=True)) == 4


def test_run_is_usable_after_corpus_update_or_deletion(tmp_path, make_corpus, train_run, capsys):
    corpus = make_corpus(CAPTIONS)
    run, features = train_run(tmp_path / "run", "idgan", corpus), corpus.load_features(range(20), "regions")
    captions = Captioner.load(run.path).caption_features(features)
    scores = evaluate_run(run.path, "val", "best", None, False, meteor=False)[0].values
    open_run(run.path, None, None, corpus.path, [])
    assert "has changed" not in capsys.readouterr().err
    metadata = corpus.path.with_name("metadata.jsonl")
    metadata.write_text(metadata.read_text().replace("dog", "puppy"))
    prepare_corpus(metadata, corpus.path, corpus.path.with_name("bu_att"), None)
    assert json.loads((corpus.path / "corpus.json").read_text())["fingerprint"] != run.fingerprint
    assert evaluate_run(run.path, "val", "best", None, False, meteor=False)[0].values == scores
    assert open_run(run.path, None, None, corpus.path, []).fingerprint == run.fingerprint
    assert "the run keeps the earlier version" in capsys.readouterr().err
    shutil.rmtree(corpus.path)
    Captioner.load(run.path).export(tmp_path / "model", include_training_captions=True)
    for path in (run.path, tmp_path / "model"):
        assert Captioner.load(path).caption_features(features) == captions
