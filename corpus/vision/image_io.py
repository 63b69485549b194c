"""Finding image files and decoding them to upright RGB, within a memory budget."""

import ctypes
import io
import math
import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from PIL import ExifTags, Image

from ...allocator import IS_GLIBC
from ...errors import UserError
from ..file_listing import IMAGE_SUFFIXES, walk_files
from .color_conversion import STRIP_PIXELS, convert_to_rgb, find_sample_range, get_sample_type, is_white_zero
from .model_files import hash_file

MAX_PIXELS = 150_000_000
MAX_SIDE = 1_000_000
TARGET_SHORT_SIDE = 1024  # no encoder input is larger, so larger images are downscaled while decoding
MAX_LONG_SIDE = 8192  # after downscaling
MAX_REPAIRED_BYTES = 2**26  # a file with malformed EXIF is read into memory
DECODING_BUDGET_BYTES = 2**30
# Peak memory of a decoder. Unlisted formats also allocate codec buffers.
BYTES_PER_PIXEL = {"PNG": 4, "BMP": 4, "GIF": 4, "JPEG": 4, "MPO": 4}
DEFAULT_BYTES_PER_PIXEL = 16
TRIM_THRESHOLD_BYTES = 2**25
# For each EXIF orientation, the operation that makes the image upright.
TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns from 89 megapixels; MAX_PIXELS replaces that limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Malformed EXIF is ignored, and Pillow's warnings about it omit the file name.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")


class MemoryBudget:
    """A semaphore weighted by bytes. A reservation above the capacity runs alone."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes, self.reserved_bytes = capacity_bytes, 0
        self.released = threading.Condition()

    @contextmanager
    def reserve(self, byte_count: int) -> Iterator[None]:
        with self.released:
            self.released.wait_for(
                lambda: not self.reserved_bytes or self.reserved_bytes + byte_count <= self.capacity_bytes
            )
            self.reserved_bytes += byte_count
        try:
            yield
        finally:
            if IS_GLIBC and byte_count > TRIM_THRESHOLD_BYTES:  # each thread's arena would retain its largest image
                ctypes.CDLL(None).malloc_trim(0)
            with self.released:
                self.reserved_bytes -= byte_count
                self.released.notify_all()


decoding_budget = MemoryBudget(DECODING_BUDGET_BYTES)


@contextmanager
def report_decoder_errors(name: object) -> Iterator[None]:
    """Convert any exception to a UserError that includes `name`. Decoders raise many types on corrupt data."""
    try:
        yield
    except Image.DecompressionBombError:
        limit = f"{MAX_PIXELS // 10**6} megapixels, or {MAX_SIDE:,} pixels per side"
        raise UserError(f"{name} exceeds the limit of {limit}") from None
    except Exception as error:
        reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else str(error)
        raise UserError(f"cannot read {name}: {getattr(error, 'strerror', None) or reason or repr(error)}") from error


def open_image(path: Path | str) -> Image.Image:
    """Return the file as upright RGB, with transparency on white, downscaled to about TARGET_SHORT_SIDE."""
    with report_decoder_errors(path), ExitStack() as reservation:
        return decode_file(Path(path), reservation)  # its buffers are freed before the reservation ends


def decode_file(path: Path, reservation: ExitStack) -> Image.Image:
    with open_header(path) as stored:
        pixel_count = stored.width * stored.height
        if pixel_count > MAX_PIXELS or max(stored.size) > MAX_SIDE:
            raise Image.DecompressionBombError
        stored.draft(None, (TARGET_SHORT_SIDE, TARGET_SHORT_SIDE))
        byte_count = stored.width * stored.height * BYTES_PER_PIXEL.get(stored.format or "", DEFAULT_BYTES_PER_PIXEL)
        if stored.info.get("progressive"):  # libjpeg holds all the 16-bit coefficients, at any draft size
            byte_count += 2 * len(stored.getbands()) * pixel_count
        reservation.enter_context(decoding_budget.reserve(byte_count))
        return normalize_image(stored)


def open_header(path: Path) -> Image.Image:
    """Open `path` without decoding it. Pillow rejects a JPEG or AVIF for malformed EXIF, which is then bypassed."""
    try:
        return Image.open(path)
    except Exception:
        if path.stat().st_size > MAX_REPAIRED_BYTES or (offset := (data := path.read_bytes()).find(b"Exif")) < 0:
            raise
    # Decoders ignore a segment or item of unknown type.
    image = Image.open(io.BytesIO(data.replace(b"Exif", b"Skip", 1)), formats=("JPEG", "AVIF"))
    image.info.setdefault("exif", data[offset : offset + 2**16])  # the orientation tag may be intact
    return image


def hash_image(path: Path) -> str:
    """Return the key under which the features of `path` are stored.

    An image that format 1 scaled incorrectly has a different key, so that its stored features are not reused.
    """
    digest = hash_file(path)
    return digest[32:] if has_format1_scaling_defect(path) else digest[:32]


def has_format1_scaling_defect(path: Path) -> bool:
    """Return whether `path` is a TIFF file whose samples format 1 scaled incorrectly."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return False
    try:
        with Image.open(path) as image:
            sample_type = get_sample_type(image)
            return bool(sample_type) and (sample_type != ("uint16", 65535) or is_white_zero(image))
    except Exception:  # `open_image` reports it
        return False


def read_image(image: str | os.PathLike[str] | Image.Image) -> Image.Image:
    """Return a file or a Pillow image as `open_image` does. A Pillow image is not modified."""
    if not isinstance(image, Image.Image):
        return open_image(Path(image))
    with report_decoder_errors(getattr(image, "filename", None) or "a Pillow image"):
        return normalize_image(image)


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 (upright) if it is absent or malformed."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        return int(orientation) if orientation in TRANSPOSITIONS else 1
    except Exception:
        return 1


def normalize_image(image: Image.Image) -> Image.Image:
    """Rotate, convert and reduce `image` one strip at a time, so that no step copies all of it."""
    image.load()
    orientation, sample_range = get_orientation(image), find_sample_range(image)
    swaps_axes = orientation >= 5
    width, height = image.size[::-1] if swaps_axes else image.size
    factor = min(width, height) // TARGET_SHORT_SIDE
    x_factor, y_factor = (max(factor, math.ceil(length / MAX_LONG_SIDE)) for length in (width, height))
    result = Image.new("RGB", (math.ceil(width / x_factor), math.ceil(height / y_factor)))
    strip_height = y_factor * max(1, STRIP_PIXELS // (width * y_factor))
    for top in range(0, height, strip_height):
        start, end = top, min(top + strip_height, height)
        if orientation in (3, 4, 7, 8):  # upright rows are in reverse order in the stored image
            start, end = height - end, height - start
        strip = image.crop((start, 0, end, width) if swaps_axes else (0, start, width, end))
        if orientation in TRANSPOSITIONS:
            strip = strip.transpose(TRANSPOSITIONS[orientation])
        result.paste(convert_to_rgb(strip, sample_range).reduce((x_factor, y_factor)), (0, top // y_factor))
    return result


def find_images(paths: Iterable[Path | str]) -> list[Path]:
    """Return the files in `paths`, and the images at any depth below its directories."""
    image_paths = []
    for path in map(Path, paths):
        if not path.exists():
            raise UserError(f"{path} does not exist")
        images = (file for file in walk_files(path) if file.suffix.lower() in IMAGE_SUFFIXES)
        files = list(images) if path.is_dir() else [path]
        if not files:
            raise UserError(f"{path} contains no images ({', '.join(IMAGE_SUFFIXES)})")
        image_paths += files
    return image_paths
