"""Region pooling, box selection and complete encoders."""

import torch
from PIL import Image
from torch.nn import functional

from duelcap.corpus.features import compute_grid_boxes, pool_boxes
from duelcap.corpus.vision.encoders import load_encoder


def test_pool_boxes_equals_mean_of_upsampled_map():
    maps = torch.randn(1, 6, 6, 3, generator=torch.Generator().manual_seed(0))
    upsampled = maps[0].repeat_interleave(10, 0).repeat_interleave(10, 1)
    boxes = torch.tensor([[3, 17, 41, 22], [0, 0, 60, 60], [55, 1, 57, 2]])
    expected = torch.stack([upsampled[y0:y1, x0:x1].mean((0, 1)) for x0, y0, x1, y1 in boxes])
    torch.testing.assert_close(pool_boxes(maps, boxes[None] / 60)[0], expected)
    cells = functional.avg_pool2d(maps.permute(0, 3, 1, 2), 2).flatten(2).mT
    torch.testing.assert_close(pool_boxes(maps, compute_grid_boxes(3)[None]), cells)


def test_select_distinct_boxes_drops_redundant_boxes():
    from duelcap.corpus.vision.pretrained import select_distinct_boxes

    boxes = torch.tensor([[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.48], [0.5, 0.5, 1.2, 1], [0.2, 0.2, 0.2, 0.9]])
    selected = select_distinct_boxes(boxes, torch.tensor([0.8, 0.7, 0.9, 1.0]))
    assert selected.tolist() == [[0.5, 0.5, 1, 1], [0, 0, 0.5, 0.5]]
    assert select_distinct_boxes(boxes[3:], torch.ones(1)).tolist() == [[0, 0, 1, 1]]


def test_detector_adds_regions_view(caption_file, prepare_command, tmp_path):
    """Use a small, randomly initialized ResNet and DETR, loaded from directories."""
    import transformers

    torch.manual_seed(0)
    resnet = {"embedding_size": 8, "hidden_sizes": [8, 8, 8, 16], "depths": [1, 1, 1, 1]}
    transformers.ResNetModel(transformers.ResNetConfig(**resnet)).save_pretrained(tmp_path / "resnet")
    transformers.ConvNextImageProcessor().save_pretrained(tmp_path / "resnet")
    sizes = {
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
    }
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(**resnet), init_std=1.0, **sizes)
    transformers.DetrForObjectDetection(config).save_pretrained(tmp_path / "detr")
    transformers.DetrImageProcessor().save_pretrained(tmp_path / "detr")

    options = ["--encoder", tmp_path / "resnet", "--regions", "detector", "--detector", tmp_path / "detr"]
    corpus = prepare_command.build_corpus(caption_file, *options, "--boxes", 3)
    assert (corpus.views, corpus.feature_dim, corpus.load_features([0], "grid").counts) == (("grid", "regions"), 16, 4)
    stored = corpus.load_features([0], "regions")
    assert 1 <= stored.counts <= 3
    assert (stored.boxes[..., 2:] > stored.boxes[..., :2]).all()
    assert load_encoder(corpus.encoder, ["grid"]).detector is None
    assert "cannot load the encoder" in prepare_command.get_error(caption_file, "--encoder", tmp_path / "images")


def test_dinov2_features_match_transformers_pipeline():
    import transformers

    name = "facebook/dinov2-small"
    image = Image.merge("RGB", [Image.radial_gradient("L"), *[Image.linear_gradient("L")] * 2]).resize((224, 224))
    encoder = load_encoder({"name": name, "grid": 4}, ["grid"])
    actual = encoder.encode_batch([encoder.resize_image(image)])["grid"]
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(image, do_resize=False, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(**inputs)
    cells = functional.avg_pool2d(expected.last_hidden_state[:, 1:].mT.unflatten(2, (16, 16)), 4).flatten(2).mT
    assert functional.cosine_similarity(actual.regions.float(), cells, dim=-1).min() > 0.99
    assert functional.cosine_similarity(actual.pooled.float(), expected.pooler_output) > 0.99
