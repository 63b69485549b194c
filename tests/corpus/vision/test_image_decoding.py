"""Bit depths, corrupt files, EXIF and the memory budget of image decoding."""

import io
import random
import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from duelcap.corpus.vision import image_io
from duelcap.corpus.vision.image_io import find_images, open_image, read_image
from duelcap.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")
LEVELS = np.arange(256.0).reshape(16, 16)


def write_tiff(path, samples, bit_count=None, photometric=1):
    """Write an uncompressed greyscale TIFF. Pillow cannot write most sample types."""
    height, width = samples.shape
    data = samples.tobytes()
    if bit_count:
        data = int("".join(f"{value:0{bit_count}b}" for value in samples.flat), 2).to_bytes(
            samples.size * bit_count // 8
        )
    order = ">" if samples.dtype.byteorder == ">" else "<"
    tags = {256: width, 257: height, 258: bit_count or 8 * samples.itemsize, 262: photometric, 273: 8, 278: height}
    tags |= {279: len(data), 339: "uif".index(samples.dtype.kind) + 1}
    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(data))
    entries = b"".join(struct.pack(f"{order}HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    path.write_bytes(header + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))
    return path


def assert_levels(image, expected):
    np.testing.assert_allclose(np.asarray(image, float), np.stack([expected] * 3, -1), atol=1)


@pytest.mark.parametrize(
    ("name", "mode", "stored", "expected_color"),
    [
        ("grey.jpg", "L", 100, (100, 100, 100)),
        ("print.jpg", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("clear.png", "RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("half.webp", "RGBA", (0, 0, 0, 128), (127, 127, 127)),
        ("deep.png", "I;16", 25700, (100, 100, 100)),
    ],
)
def test_open_image_converts_mode_to_rgb(name, mode, stored, expected_color, tmp_path):
    Image.new(mode, (16, 16), stored).save(tmp_path / name)
    np.testing.assert_allclose(open_image(tmp_path / name).getpixel((8, 8)), expected_color, atol=3)


def test_open_image_applies_exif_orientation(tmp_path):
    image, exif = Image.new("RGB", (64, 32)), Image.Exif()
    image.paste("white", (0, 0, 32, 32))
    exif[0x0112] = 6
    image.save(tmp_path / "turned.jpg", exif=exif)
    upright = open_image(tmp_path / "turned.jpg")
    assert (upright.size, upright.getpixel((16, 8))) == ((32, 64), (255, 255, 255))


def test_open_image_enforces_pixel_limit(tmp_path, monkeypatch):
    Image.new("1", (2000, 1001)).save(tmp_path / "large.png")
    monkeypatch.setattr(image_io, "MAX_PIXELS", 2_000_000)
    with pytest.raises(UserError, match="limit of 2 megapixels"):
        open_image(tmp_path / "large.png")


def test_find_images_lists_each_non_hidden_image_once(tmp_path):
    (tmp_path / "my photos").mkdir()
    (tmp_path / "my photos" / "loop").symlink_to(tmp_path)
    for name in ("my photos/b.JPG", "my photos/._b.JPG", "a.webp", "notes.txt"):
        (tmp_path / name).touch()
    assert find_images([tmp_path]) == [tmp_path / "a.webp", tmp_path / "my photos" / "b.JPG"]


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *[(f"{order}u2", 0, 65535) for order in "<>"],
        *[(f"{order}i4", 0, white) for order in "<>" for white in (255, 4095, 65535, 10**6, 2**31 - 1)],
        *[(f"{order}f4", 0, white) for order in "<>" for white in (1, 1.2, 255, 65535, 1e9)],
        ("<u4", 0, 2**32 - 1),
        ("<u4", 0, 65535),
        ("i1", -128, 127),
        ("<i2", 0, 32767),
        (">i2", -1024, 3071),
        ("<i4", -(2**31), 2**31 - 1),
        ("<f4", -1, 1),
    ],
)
def test_tiff_samples_are_scaled_to_8_bits(dtype, black, white, tmp_path):
    samples = (black + LEVELS / 255 * (white - black)).astype(dtype)
    assert_levels(open_image(write_tiff(tmp_path / "ramp.tif", samples)), LEVELS)


@pytest.mark.parametrize(("mode", "value"), [("I", 100), ("I", 25700), ("I", 842150450), ("F", 100 / 255), ("F", 100)])
def test_uniform_gray_level_is_preserved(mode, value, tmp_path):
    image = Image.new(mode, (4, 4), value)
    image.save(tmp_path / "grey.tif", compression="tiff_lzw")
    assert open_image(tmp_path / "grey.tif").getpixel((0, 0)) == read_image(image).getpixel((0, 0)) == (100,) * 3


def test_tiff_tags_determine_sample_range(tmp_path):
    path = tmp_path / "ramp.tif"
    assert_levels(open_image(write_tiff(path, (LEVELS / 255 * 4095).astype("<u2"), bit_count=12)), LEVELS)
    assert_levels(open_image(write_tiff(path, (LEVELS * 257).astype("<u2"), photometric=0)), 255 - LEVELS)


def test_non_finite_samples_do_not_affect_the_scale():
    image = Image.fromarray(np.array([[np.nan, np.inf, -np.inf, 0.4]], np.float32))
    assert_levels(read_image(image), np.array([[0, 255, 0, 102]]))


def test_transparent_16_bit_value_is_white(tmp_path):
    Image.fromarray(np.array([[257, 25700]], np.uint16)).save(tmp_path / "keyed.png", transparency=257)
    assert_levels(open_image(tmp_path / "keyed.png"), np.array([[255, 100]]))


@pytest.mark.parametrize("mode", Image.MODES)
def test_read_image_converts_every_mode_to_rgb(mode):
    image = read_image(Image.new(mode, (3, 2)))
    assert (image.mode, image.size) == ("RGB", (3, 2))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_strip_processing_equals_whole_image_processing(orientation, tmp_path, monkeypatch):
    monkeypatch.setattr(image_io, "TARGET_SHORT_SIDE", 10)
    monkeypatch.setattr(image_io, "STRIP_PIXELS", 300)
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(31, 47, 4), dtype=np.uint8))
    image.save(tmp_path / "noise.png", exif=exif)
    with Image.open(tmp_path / "noise.png") as stored:
        upright = ImageOps.exif_transpose(stored)
        expected = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB").reduce(3)
        np.testing.assert_array_equal(read_image(stored), expected)
    np.testing.assert_array_equal(open_image(tmp_path / "noise.png"), expected)


def encode_image(image_format):
    """Return a 32 x 16 image whose EXIF has a resolution and a 90-degree orientation."""
    exif, buffer = Image.Exif(), io.BytesIO()
    exif.update({0x010F: "maker", 0x0112: 6, 0x011A: 72.0, 0x011B: 72.0, 0x0128: 2})
    Image.radial_gradient("L").resize((32, 16)).convert("RGB").save(buffer, image_format, exif=exif.tobytes())
    return buffer.getvalue()


def corrupt_bytes(data, start, end, generator):
    data = bytearray(data)
    for _ in range(3):
        data[generator.randrange(start, end)] = generator.choice([0, 1, 2, 7, 255])
    return data


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP", "AVIF"])
def test_open_image_ignores_malformed_exif(image_format, tmp_path):
    data, generator, path = encode_image(image_format), random.Random(0), tmp_path / "image"
    start = data.index(b"MM\0*")
    for _ in range(100):
        path.write_bytes(corrupt_bytes(data, start, start + 70, generator))
        assert sorted(open_image(path).size) == [16, 32]


def test_orientation_is_applied_despite_malformed_tag(tmp_path):
    resolution_tag = struct.pack(">HHI", 0x011A, 5, 1)
    data = encode_image("JPEG")
    assert resolution_tag in data
    (tmp_path / "photo.jpg").write_bytes(data.replace(resolution_tag, struct.pack(">HHI", 0x011A, 5, 0)))
    assert open_image(tmp_path / "photo.jpg").size == (16, 32)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF"])
def test_decoder_error_includes_file_path(image_format, tmp_path):
    data, generator, path = encode_image(image_format), random.Random(0), tmp_path / "damaged"
    messages = []
    for damaged in [b"", data[:20], *(corrupt_bytes(data, len(data) // 2, len(data), generator) for _ in range(40))]:
        path.write_bytes(damaged)
        try:
            open_image(path)
        except UserError as error:
            messages.append(str(error))
    assert len(messages) >= 2
    assert all(str(path) in message for message in messages)


def test_prepare_reports_corrupt_avif_as_skipped(captions_by_name, caption_file, prepare_command, tmp_path):
    name, data = next(iter(captions_by_name)), encode_image("AVIF")
    payload_start = data.index(b"mdat") + 4
    (tmp_path / "images" / name).write_bytes(data[:payload_start].ljust(len(data), b"\0"))
    assert len(prepare_command.build_corpus(caption_file)) == len(captions_by_name) - 1
    assert name in prepare_command.skipped[name]


def test_extreme_aspect_ratios_are_reduced_or_rejected(tmp_path):
    Image.new("1", (20_000, 4)).save(tmp_path / "wide.png")
    assert open_image(tmp_path / "wide.png").size == (6667, 4)
    Image.new("1", (1_000_001, 1)).save(tmp_path / "line.png")
    with pytest.raises(UserError, match="1,000,000 pixels per side"):
        open_image(tmp_path / "line.png")


MEASURE_PEAK_MEMORY = """
import re, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from duelcap.allocator import configure_allocator
from duelcap.corpus.vision import image_io

def get_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

configure_allocator()
image_io.decoding_budget.capacity_bytes = 2**27
initial_bytes = get_peak_bytes()
with ThreadPoolExecutor(3) as threads:
    list(threads.map(lambda path: image_io.open_image(path).size, sys.argv[1:]))
print(get_peak_bytes() - initial_bytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_share_one_memory_budget(tmp_path):
    image = Image.new("RGB", (6144, 6144))
    image.save(tmp_path / "large.png", compress_level=1)
    peak_bytes = int(
        subprocess.check_output([sys.executable, "-c", MEASURE_PEAK_MEMORY, *[tmp_path / "large.png"] * 3])
    )
    assert peak_bytes < 2.5 * 4 * image.width * image.height  # three decoded images would use 3 * 4 bytes per pixel
