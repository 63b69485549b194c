"""Features and identity of small, randomly initialized networks, with transformers as the reference."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from duelcap.corpus.store import Corpus
from duelcap.corpus.vision.encoder_specs import (
    is_same_encoder,
    make_portable_spec,
    relocate_encoder_spec,
    resolve_encoder_spec,
)
from duelcap.corpus.vision.encoders import load_encoder
from duelcap.errors import UserError

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8))
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "patch_size": 8}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 8, 16], "depths": [1, 1, 1, 1]}
DETR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
SQUARE = {"size": {"height": 32, "width": 32}}


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path):
    """Use float32 on every CPU, and keep links to local encoders out of the user's cache."""
    monkeypatch.setattr("duelcap.corpus.vision.pretrained.select_working_dtype", lambda *_: torch.float32)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture
def save_model(transformers, tmp_path):
    """Return a function that saves a random model and a processor, both given by class name."""

    def write_model(model_name, config, processor_name, processor_options, directory="encoder", seed=0):
        torch.manual_seed(seed)
        model_class = getattr(transformers, model_name)
        model = model_class(model_class.config_class(**config)).eval()
        processor = getattr(transformers, processor_name)(**processor_options)
        model.save_pretrained(tmp_path / directory)
        processor.save_pretrained(tmp_path / directory)
        return tmp_path / directory, model, processor

    return write_model


@pytest.fixture
def save_vit(save_model):
    def write_vit(directory="encoder", seed=0, **processor_options):
        config = VIT | {"image_size": 32}
        return save_model("ViTModel", config, "ViTImageProcessor", SQUARE | processor_options, directory, seed)[0]

    return write_vit


@pytest.fixture
def save_detector(save_model, transformers):
    def write_detector(seed=0):
        config = DETR | {"backbone_config": transformers.ResNetConfig(**RESNET), "init_std": 1.0, "num_queries": 9}
        return save_model("DetrForObjectDetection", config, "DetrImageProcessor", {}, "detector", seed)[0]

    return write_detector


@pytest.fixture
def save_timm_model(transformers, tmp_path):
    def write_timm_model(architecture, side, model_args, fixed_input_size=True):
        pretrained_cfg = {"input_size": [3, side, side], "fixed_input_size": fixed_input_size, "crop_pct": 1.0}
        pretrained_cfg |= {"interpolation": "bilinear", "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
        config = transformers.TimmWrapperConfig(
            architecture=architecture, model_args=model_args, pretrained_cfg=pretrained_cfg
        )
        torch.manual_seed(0)
        model = transformers.TimmWrapperModel(config).eval()
        model.save_pretrained(tmp_path / "timm")
        return tmp_path / "timm", model, transformers.AutoImageProcessor.from_pretrained(tmp_path / "timm")

    return write_timm_model


def encode_image(spec, view="grid"):
    encoder = load_encoder(spec, [view])
    return encoder.encode_batch([encoder.resize_image(IMAGE)] * 2)[view]


def resolve_spec(name, grid=4, **keys):
    return resolve_encoder_spec({"name": str(name), "grid": grid, **keys})


def assert_features(features, cells, pooled):
    """Compare with `cells` [1, N, D] and `pooled` [1, D]. The processors' resampling rounds differently."""
    for actual, expected in ((features.regions, cells), (features.pooled, pooled)):
        assert actual[1:].shape == expected.shape
        assert (actual[1:] - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    "options",
    [{"resample": 2}, {"resample": 3}, {"do_normalize": False}, {"do_rescale": False}, {"rescale_factor": 1 / 127.5}],
    ids=str,
)
@torch.no_grad()
def test_processor_options_are_applied(options, save_model):
    directory, model, processor = save_model(
        "ViTModel", VIT | {"image_size": 32}, "ViTImageProcessor", SQUARE | options
    )
    output = model(**processor(IMAGE, return_tensors="pt"))
    assert_features(encode_image(resolve_spec(directory)), output.last_hidden_state[:, 1:], output.pooler_output)


@torch.no_grad()
def test_configured_size_applies_when_the_processor_size_fails(save_model):
    directory, model, processor = save_model("SiglipVisionModel", VIT | {"image_size": 32}, "SiglipImageProcessor", {})
    output = model(**processor(IMAGE, **SQUARE, return_tensors="pt"))
    assert_features(encode_image(resolve_spec(directory)), output.last_hidden_state, output.pooler_output)


@torch.no_grad()
def test_naflex_encoder_receives_patch_inputs(save_model):
    options = {"patch_size": 8, "max_num_patches": 16}
    directory, model, processor = save_model("Siglip2VisionModel", VIT, "Siglip2ImageProcessor", options)
    output = model(**processor(IMAGE, return_tensors="pt"))
    assert_features(encode_image(resolve_spec(directory)), output.last_hidden_state, output.pooler_output)


@torch.no_grad()
def test_masked_autoencoder_keeps_all_patches_in_order(save_model):
    directory, model, processor = save_model("ViTMAEModel", VIT | {"image_size": 32}, "ViTImageProcessor", SQUARE)
    model.config.mask_ratio = 0.0
    output = model(**processor(IMAGE, return_tensors="pt"))
    cells = output.last_hidden_state[:, 1:][:, output.ids_restore[0]]
    assert_features(encode_image(resolve_spec(directory)), cells, cells.mean(1))


@torch.no_grad()
def test_register_tokens_are_excluded_from_feature_map(save_model):
    config = VIT | {"image_size": 32, "num_register_tokens": 8}
    directory, model, processor = save_model("Dinov2WithRegistersModel", config, "ViTImageProcessor", SQUARE)
    output = model(**processor(IMAGE, return_tensors="pt"))
    assert_features(encode_image(resolve_spec(directory)), output.last_hidden_state[:, 9:], output.pooler_output)


SWIN = ("swin_tiny_patch4_window7_224", 32, {"img_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]})
TIMM_VIT = ("vit_tiny_patch16_224", 64, {"img_size": 64, "embed_dim": 12, "depth": 1, "num_heads": 1})


@pytest.mark.parametrize("arguments", [SWIN, TIMM_VIT], ids=["channels-last", "fixed-size"])
@torch.no_grad()
def test_timm_transformer_features_match_reference(arguments, save_timm_model):
    directory, model, processor = save_timm_model(*arguments)
    output = model(**processor(IMAGE))
    cells = output.last_hidden_state.flatten(1, -2)[:, -16:]
    assert_features(encode_image(resolve_spec(directory)), cells, output.pooler_output)
    with pytest.raises(UserError, match="--grid 8 exceeds"):
        encode_image(resolve_spec(directory, grid=8))


@torch.no_grad()
def test_convolutional_input_size_scales_with_grid(save_timm_model):
    directory, model, processor = save_timm_model("mobilenetv3_small_050", 64, {}, fixed_input_size=False)
    pixels = processor.val_transforms.transforms[-1](torch.tensor(np.asarray(IMAGE)).permute(2, 0, 1) / 255)
    cells = model(pixels[None]).last_hidden_state.flatten(2).mT
    encoder = load_encoder(resolve_spec(directory, grid=3), ["grid"])
    maps, pooled = encoder.backbone(torch.tensor(encoder.resize_image(IMAGE)[0])[None])
    torch.testing.assert_close(maps.flatten(1, 2) / cells.norm(), cells / cells.norm())
    torch.testing.assert_close(pooled / cells.norm(), cells.mean(1) / cells.norm())


@torch.no_grad()
def test_rt_detr_input_is_not_normalized(save_model, transformers):
    from duelcap.corpus.vision.pretrained import select_distinct_boxes

    backbone = transformers.RTDetrResNetConfig(**RESNET, layer_type="basic", out_indices=[2, 3, 4])
    config = DETR | {"backbone_config": backbone, "encoder_in_channels": [8, 8, 16], "encoder_hidden_dim": 32}
    config |= {"decoder_in_channels": [32] * 3, "num_queries": 9, "initializer_range": 0.2}
    size = {"size": {"height": 96, "width": 96}}
    directory, model, processor = save_model("RTDetrForObjectDetection", config, "RTDetrImageProcessor", size)
    inputs = processor(IMAGE, return_tensors="pt")
    [detections] = processor.post_process_object_detection(model(**inputs), threshold=0.0)
    spec = resolve_spec("pixels", detector=str(directory), boxes=9)
    detector = load_encoder(spec, ["regions"]).detector
    torch.testing.assert_close(
        detector.preprocess(torch.tensor(np.asarray(IMAGE))[None])["pixel_values"], inputs.pixel_values
    )
    torch.testing.assert_close(
        encode_image(spec, "regions").boxes[0], select_distinct_boxes(detections["boxes"], detections["scores"])
    )


def test_models_without_a_patch_grid_are_rejected_by_name(save_model, save_detector):
    config = VIT | {"image_size": [32, 32], "num_detection_tokens": 5}
    yolos = save_model("YolosModel", config, "ViTImageProcessor", SQUARE)[0]
    for directory, reason in ((yolos, "not a square grid"), (save_detector(), "not a feature map")):
        with pytest.raises(UserError, match=f"{directory}: .*{reason}"):
            load_encoder(resolve_spec(directory), ["grid"])


def test_random_output_is_rejected_by_name(save_vit, monkeypatch):
    directory = save_vit()
    dropout = functional.dropout
    monkeypatch.setattr(functional, "dropout", lambda values, *_, **__: dropout(values, 0.5))
    with pytest.raises(UserError, match=f"{directory}: its output is random"):
        load_encoder(resolve_spec(directory), ["grid"])


def test_truncated_weights_are_rejected_by_name(save_vit):
    weights = save_vit() / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"cannot load the encoder {weights.parent}"):
        load_encoder(resolve_spec(weights.parent), ["grid"])


@pytest.mark.parametrize("change", [{"seed": 1}, {"image_mean": [0.1] * 3}], ids=["weights", "preprocessing"])
def test_modified_files_change_encoder_identity(change, save_vit, caption_file, prepare_command):
    directory = save_vit()
    first = prepare_command.build_corpus(caption_file, "--encoder", directory)
    save_vit(**change)
    second = prepare_command.build_corpus(caption_file, "--encoder", directory)
    assert first.fingerprint != second.fingerprint
    assert not is_same_encoder(first.encoder, second.encoder)
    assert "has changed" in prepare_command.get_error(caption_file, "--encoder", directory, "--out", first.path)
    with pytest.raises(UserError, match=f"the encoder {directory} differs"):
        load_encoder(first.encoder, ["grid"])


def test_changed_detector_is_rejected(save_detector):
    spec = resolve_spec("pixels", detector=str(save_detector()), boxes=3)
    with pytest.raises(UserError, match=f"the detector {save_detector(seed=1)} differs"):
        load_encoder(spec, ["regions"])


def test_moved_files_keep_encoder_identity(save_vit, caption_file, prepare_command, tmp_path):
    first = prepare_command.build_corpus(caption_file, "--encoder", save_vit())
    moved = (tmp_path / "encoder").rename(tmp_path / "moved")
    second = prepare_command.build_corpus(caption_file, "--encoder", moved, "--out", first.path)
    assert second.fingerprint == first.fingerprint
    assert is_same_encoder(first.encoder, second.encoder)
    assert torch.equal(
        encode_image(second.encoder).pooled, encode_image(relocate_encoder_spec(first.encoder, moved)).pooled
    )


def test_portable_spec_loads_without_local_path(save_vit, tmp_path):
    spec = resolve_spec(save_vit())
    portable, expected = make_portable_spec(spec), encode_image(spec).pooled
    assert tmp_path.name not in json.dumps(portable)
    assert torch.equal(encode_image(portable).pooled, expected)
    moved = (tmp_path / "encoder").rename(tmp_path / "moved")
    with pytest.raises(UserError, match="--encoder DIR"):
        encode_image(portable)
    assert torch.equal(encode_image(relocate_encoder_spec(portable, moved)).pooled, expected)
    with pytest.raises(UserError, match="differs"):
        encode_image(relocate_encoder_spec(portable, save_vit("other", seed=1)))


def test_hub_commit_is_pinned_offline(save_vit, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--owner--model"

    def publish_commit(seed):
        commit, source = str(seed) * 40, save_vit(f"source{seed}", seed)
        for name in ("refs", "blobs", f"snapshots/{commit}"):
            (repository / name).mkdir(parents=True, exist_ok=True)
        for path in source.iterdir():
            blob = shutil.copy(path, repository / "blobs" / hashlib.sha256(path.read_bytes()).hexdigest())
            (repository / "snapshots" / commit / path.name).symlink_to(blob)
        (repository / "refs" / "main").write_text(commit)
        return source

    local = resolve_spec(publish_commit(1))
    pinned = resolve_spec("owner/model")
    publish_commit(2)
    assert (pinned["revision"], pinned["sha256"]) == ("1" * 40, local["sha256"])
    assert torch.equal(encode_image(pinned).pooled, encode_image(local).pooled)
    assert resolve_encoder_spec({"name": "owner/model", "grid": 4}, pinned) == pinned
    assert not is_same_encoder(resolve_spec("owner/model"), pinned)


@pytest.fixture
def prepare_format1(prepare_command, monkeypatch):
    """Return a function that prepares a corpus whose encoder spec has no identity."""

    def prepare_without_identity(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr("duelcap.corpus.build.pipeline.resolve_encoder_spec", lambda requested, _stored: requested)
            return prepare_command.build_corpus(*arguments)

    return prepare_without_identity


@torch.no_grad()
def test_format1_spec_keeps_bicubic_resampling(save_model):
    directory, model, processor = save_model("ViTModel", VIT | {"image_size": 32}, "ViTImageProcessor", SQUARE)
    assert processor.resample == Image.Resampling.BILINEAR
    output = model(**processor(IMAGE, resample=Image.Resampling.BICUBIC, return_tensors="pt"))
    features = encode_image({"name": str(directory), "grid": 4})
    assert_features(features, output.last_hidden_state[:, 1:], output.pooler_output)


def count_rows(corpus):
    return len((corpus.path / "features" / "rows.jsonl").read_text().splitlines())


def test_format1_append_requires_verified_encoder(save_vit, caption_file, prepare_command, prepare_format1, tmp_path):
    options = caption_file, "--encoder", save_vit(), "--out", tmp_path / "out"
    original = prepare_format1(*options)
    verified = prepare_command.build_corpus(*options)
    assert (verified.fingerprint, count_rows(verified)) == (original.fingerprint, 12)
    assert verified.encoder["sha256"] == resolve_spec(tmp_path / "encoder")["sha256"]

    IMAGE.save(tmp_path / "images" / "new.png")
    caption_file.write_text(json.dumps({"new.png": ["Noise"]}))
    save_vit(seed=1)
    assert "does not reproduce the features" in prepare_command.get_error(*options, "--append")
    assert (Corpus(original.path).encoder, count_rows(original)) == (verified.encoder, 12)
    save_vit()
    assert count_rows(prepare_command.build_corpus(*options, "--append")) == 13


def test_format1_detector_is_verified(save_detector, caption_file, prepare_command, prepare_format1, tmp_path):
    options = caption_file, "--regions", "detector", "--detector", save_detector(), "--out", tmp_path / "out"
    assert prepare_format1(*options).fingerprint == prepare_command.build_corpus(*options).fingerprint
    save_detector(seed=1)
    assert "does not reproduce the features" in prepare_command.get_error(*options)


def test_incorrect_format1_features_are_reported(save_vit, caption_file, prepare_command, prepare_format1, tmp_path):
    options = caption_file, "--encoder", save_vit(do_normalize=False), "--out", tmp_path / "out"
    prepare_format1(*options)
    prepare_command.build_corpus(*options)
    assert any("were not normalized" in note for note in prepare_command.summary["notes"])
