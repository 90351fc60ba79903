"""From an image file of any mode to upright RGB pixels."""

from functools import cache
from typing import Any, BinaryIO

import numpy as np

from ringfeed_shared.extras import require
from ringfeed_shared.memory import Bytes

# Pillow picks a decoder by content, not by name, and some of its others start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_ORIENTATION_TAG = 0x0112
# For each EXIF orientation, the member of `Image.Transpose` that undoes it.
_UNDO = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_SIDEWAYS = (5, 6, 7, 8)


@cache
def pillow() -> tuple[Any, list[str]]:
    """`PIL.Image` with its decoders loaded, and the formats to try."""
    module = require("PIL.Image", "images")
    module.init()
    return module, [name for name in _FORMATS if name in module.OPEN]


def decode(stream: BinaryIO, size: tuple[int, int] | None, crop: bool) -> Bytes:
    """Read-only pixels, height x width x 3. With `crop`, the centre fills `size` and nothing is stretched."""
    module, formats = pillow()
    with module.open(stream, formats=formats) as image:
        if image.format == "TIFF":
            image.load()  # Pillow turns a TIFF upright as it loads it, and drops the tag.
        orientation = image.getexif().get(_ORIENTATION_TAG)
        if size is None:
            image = _in_eight_bits(image)
        else:
            # Turning comes last, when the image is small. Pillow gives sizes as (width, height).
            image = _resized(image, size if orientation in _SIDEWAYS else size[::-1], crop)
        if orientation in _UNDO:
            image = image.transpose(module.Transpose[_UNDO[orientation]])
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _resized(image: Any, size: tuple[int, ...], crop: bool) -> Any:
    # A JPEG is decoded at 1/2, 1/4 or 1/8 of its size where that leaves enough pixels.
    draft = image.draft(None, size)
    width, height = draft[1][2:] if draft else image.size
    box = (0.0, 0.0, width, height)
    if crop:
        scale = min(width / size[0], height / size[1])
        left, top = max(width - scale * size[0], 0) / 2, max(height - scale * size[1], 0) / 2
        box = (left, top, width - left, height - top)
    return _in_eight_bits(image).resize(size, pillow()[0].Resampling.BILINEAR, box, reducing_gap=3)


def _in_eight_bits(image: Any) -> Any:
    """The image in RGB, or in grey, which is three times cheaper to resize."""
    if image.mode in ("RGB", "L"):
        return image
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255 rather than scale them.
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values run from {values.min()} to {values.max()}, not within 0 to {white}")
        return pillow()[0].fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # Pillow warns about the direct way.
    return image.convert("RGB")
