"""Images in one folder for each class."""

import operator
import os
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from ringfeed_shared.datasets.decoding import decode, pillow
from ringfeed_shared.datasets.files import (
    FileDataset,
    PathLike,
    absolute,
    folder_files,
    is_hidden,
    reading,
    sampled_digest,
)
from ringfeed_shared.errors import DatasetChangedError, DatasetError
from ringfeed_shared.hashing import digest
from ringfeed_shared.memory import Bytes
from ringfeed_shared.permutation import Indices
from ringfeed_shared.schema import Column, Field, Schema

SUFFIXES = tuple(f".{end}" for end in "jpg jpeg jpe jfif png webp bmp gif tif tiff ppm pgm pbm avif".split())  # noqa: SIM905
_SAMPLED_BYTES = 2**15  # From each file that goes into the fingerprint, so it never changes.


class ImageFolder(FileDataset):
    """`image` (uint8, height x width x 3) and `label` (int64) for each image under `path/<class>/`.

    Args:
        path: A folder of class folders. One that holds only images is a single class.
        size: (height, width), or one number for a square. None keeps each image's own size.
        crop: Fill `size` with the centre of the image rather than stretch it.
        classes: The class names in the order of their labels. By default, the folders' names, sorted.
    """

    def __init__(
        self,
        path: PathLike,
        size: int | Sequence[int] | None = None,
        *,
        crop: bool = False,
        classes: Sequence[str] | None = None,
    ) -> None:
        self.path, self.size, self.crop = absolute(path), _checked_size(size), bool(crop)
        if crop and size is None:
            raise ValueError("crop=True needs a size.")
        # A set's order differs from one process to the next, and so would the labels.
        if classes is not None and (
            isinstance(classes, str | set | frozenset) or len(set(classes)) != len(classes)
        ):
            raise ValueError(f"classes must be a list of different names, not {classes!r}.")
        classes = None if classes is None else list(classes)
        super().__init__(path=self.path, size=self.size, crop=crop, classes=classes)
        pillow()  # Before the workers fork, so that each need not load it.
        self._list(classes)
        self.metadata = {"classes": list(self.classes)}
        if self.size is not None:
            image = Field("image", (*self.size, 3), np.dtype(np.uint8))
            self.schema = Schema.of_fields([image, Field("label", (), np.dtype(np.int64))])

    def _list(self, classes: Sequence[str] | None) -> None:
        with reading(self.path):
            if os.path.isfile(self.path):
                raise DatasetError(f"{self.path} is a file, but ImageFolder needs a folder.")
            with os.scandir(self.path) as scan:
                folders = sorted(entry.name for entry in scan if entry.is_dir() and not is_hidden(entry.name))
        # A folder without images is still a class, so that labels agree between splits.
        self.classes = folders if classes is None else list(classes)
        # Flat arrays: reading a Python object writes to its page, which would copy the list into each worker.
        self._names, self._ends, self._stamps, self._labels = bytearray(), array("q"), array("q"), array("q")
        for name in folders:
            self._add(name, folder_files(os.path.join(self.path, name), SUFFIXES, recursive=True))
        if not self._labels:
            name = os.path.basename(self.path)
            self.classes = [name] if classes is None else self.classes
            self._add(name, folder_files(self.path, SUFFIXES))
        if not self._labels:
            raise DatasetError(f"{self.path} holds no images. These endings count: {' '.join(SUFFIXES)}")

    def _add(self, name: str, files: list[str]) -> None:
        if not files:
            return
        if name not in self.classes:
            raise DatasetError(f"{self.path} has images of the class {name!r}, which is not in classes=.")
        self._labels.extend([self.classes.index(name)] * len(files))
        prefix = len(os.path.join(self.path, ""))
        for file in sorted(files, key=os.path.split):  # torchvision's order.
            with reading(file):
                self._stamps.extend(_stamp(os.stat(file)))
            self._names += os.fsencode(file[prefix:])
            self._ends.append(len(self._names))

    def __len__(self) -> int:
        return len(self._labels)

    @property
    def labels(self) -> Indices:
        """Every sample's label, for instance to balance the classes with `weights=`."""
        return np.array(self._labels, np.int64)

    def locate(self, index: int) -> str:
        index = self.in_range(index)
        name = self._names[self._ends[index - 1] if index else 0 : self._ends[index]]
        return os.path.join(self.path, os.fsdecode(bytes(name)))

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = self.in_range(index)
        return {"image": self._pixels(index).copy(), "label": np.int64(self._labels[index])}

    def gather(self, indices: Indices, out: Sequence[Column]) -> None:
        images, labels = out
        for row, index in enumerate(indices.tolist()):
            images[row], labels[row] = self._pixels(index), self._labels[index]

    def _pixels(self, index: int) -> Bytes:
        with self._open(index) as stream:
            try:
                return decode(stream, self.size, self.crop)
            except Exception as error:  # Pillow's decoders raise many types.
                raise DatasetError(f"Cannot decode the image {stream.name}: {error}") from error

    @contextmanager
    def _open(self, index: int) -> Iterator[BinaryIO]:
        """A sample's file, which must still be the one that was listed when the block ends."""
        path = self.locate(index)
        try:
            with reading(path), open(path, "rb") as stream:
                yield stream
        finally:  # Also after an error, of which the change would be the real cause.
            if not os.path.exists(path) or _stamp(os.stat(path)) != self._stamps[2 * index : 2 * index + 2]:
                raise DatasetChangedError(
                    f"{path} was changed or removed while in use. Open the folder again."
                )

    @cached_property
    def _fingerprint(self) -> str:
        """Made from the files' bytes, since the pixels differ between versions of a decoder."""
        sizes = np.array(self._stamps[::2], "<i8")
        listing = digest(sizes.data, self.labels.astype("<i8").data)
        return sampled_digest(
            len(self), _SAMPLED_BYTES, self._middles, "images", listing, self.size, self.crop
        )

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def _middles(self, indices: Indices) -> Iterator[Bytes]:
        for index in indices.tolist():
            with self._open(index) as stream:
                stream.seek(max(self._stamps[2 * index] - _SAMPLED_BYTES, 0) // 2)
                yield np.frombuffer(stream.read(_SAMPLED_BYTES), np.uint8)


def _stamp(status: os.stat_result) -> "array[int]":
    return array("q", (status.st_size, status.st_mtime_ns))


def _checked_size(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = [operator.index(side) for side in (size if np.ndim(size) else (size, size))]
    if len(sides) != 2 or min(sides) < 1:
        raise ValueError(f"size must be (height, width), both at least 1, not {size!r}.")
    return sides[0], sides[1]
