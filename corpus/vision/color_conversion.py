"""Converting images of any mode and bit depth to 8-bit RGB."""

from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

STRIP_PIXELS = 2**20
# 32-bit files usually contain data of a smaller range. A range is assumed only if the data reach this fraction of it.
MIN_RANGE_FRACTION = 1 / 8
UNSIGNED, SIGNED = (1,), (2,)  # values of the TIFF tag SampleFormat


class SampleRange(NamedTuple):
    """How to interpret the samples of a grayscale image that is not unsigned 8-bit."""

    dtype: str
    black: float
    white: float


def get_sample_type(image: Image.Image) -> tuple[str, float] | None:
    """Return the true dtype of the samples and their maximum value, or None if Pillow converts them correctly."""
    tags = getattr(image, "tag_v2", None)
    bit_count = tags[Tag.BitsPerSample][0] if tags and Tag.BitsPerSample in tags else None
    sample_format = tags.get(Tag.SampleFormat, UNSIGNED) if tags else None
    if image.mode == "F":
        return "float32", 65535
    if image.mode.startswith("I;16"):
        return "uint16", 2 ** (bit_count or 16) - 1
    if image.mode == "I":
        return ("uint32", 2**32 - 1) if sample_format == UNSIGNED else ("int32", 2 ** ((bit_count or 32) - 1) - 1)
    return ("int8", 127) if image.mode == "L" and sample_format == SIGNED else None


def is_white_zero(image: Image.Image) -> bool:
    return bool(getattr(image, "tag_v2", {}).get(Tag.PhotometricInterpretation) == 0)


def find_extrema(image: Image.Image, dtype: str) -> tuple[float, float]:
    """Return the minimum and maximum of 0 and the finite samples."""
    minimum = maximum = 0.0
    row_count = max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, row_count):
        samples = np.asarray(image.crop((0, top, image.width, min(top + row_count, image.height)))).astype(dtype)
        samples = samples[np.isfinite(samples)]
        minimum, maximum = min(minimum, float(samples.min(initial=0))), max(maximum, float(samples.max(initial=0)))
    return minimum, maximum


def find_sample_range(image: Image.Image) -> SampleRange | None:
    """Return the sample values that map to black and white, or None if Pillow converts `image` correctly."""
    if not (sample_type := get_sample_type(image)):
        return None
    dtype, type_maximum = sample_type
    black, white = 0.0, type_maximum
    if dtype != "uint16":
        black, maximum = find_extrema(image, dtype)
        limits = sorted(limit for limit in (255, 65535, type_maximum) if limit <= type_maximum)
        smallest = 1 if dtype == "float32" else limits[0]
        white = next((limit for limit in (smallest, *limits) if maximum <= limit), maximum)
        if black < 0 or (white > smallest and maximum < white * MIN_RANGE_FRACTION):
            white = maximum
    return SampleRange(dtype, white, black) if is_white_zero(image) else SampleRange(dtype, black, white)


def scale_samples(image: Image.Image, sample_range: SampleRange) -> Image.Image:
    """Return `image` as 8-bit grayscale. NaN becomes black, and a transparent value white."""
    dtype, black, white = sample_range
    samples = np.asarray(image).astype(dtype)
    levels = (samples - np.float64(black)) * (255 / (white - black))
    levels = np.nan_to_num(levels.clip(0, 255))
    if "transparency" in image.info:
        levels[samples == image.info["transparency"]] = 255
    # Stored features of 16-bit images were computed from truncated levels.
    return Image.fromarray((levels if dtype == "uint16" else levels.round()).astype(np.uint8))


def convert_to_rgb(image: Image.Image, sample_range: SampleRange | None) -> Image.Image:
    """Return `image` as RGB, with transparency on white. `sample_range` is that of the whole image."""
    if sample_range:
        image = scale_samples(image, sample_range)
    elif image.has_transparency_data:
        image = image.convert("LA") if image.mode == "La" else image
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
