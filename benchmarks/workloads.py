"""The benchmark's data, and each workload in the forms that ringfeed and its peers read best.

Every class is a plain map-style dataset. `fetch` reads a whole batch in one call where the data allows it, which
is how the peers are run, and `for_ringfeed` is what a ringfeed user would write.
"""

import io
import os
from functools import cached_property
from pathlib import Path

import numpy as np

import ringfeed

DATA = Path(os.environ.get("RINGFEED_BENCH_DATA", Path(__file__).parents[1] / "build" / "bench-data"))


def stored(name, write):
    """The path of a data file, which `write(path, rng)` makes the first time."""
    path = DATA / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{os.getpid()}-{path.name}")
        write(partial, np.random.default_rng(list(name.encode())))
        partial.rename(path)
    return path


def stored_array(name, shape, dtype, high=256):
    def write(path, rng):
        array = np.lib.format.open_memmap(path, "w+", dtype, shape)
        step = max(1, 2**26 // (array[:1].nbytes or 1))
        for start in range(0, len(array), step):
            block = array[start : start + step]
            block[...] = rng.integers(0, high, block.shape, np.uint8 if high <= 256 else np.uint16)
        array.flush()

    return stored(name, write)


def mapped(path):
    return np.load(path, mmap_mode="r").view(np.ndarray)  # Indexing an np.memmap is slower.


def photo(rng, width, height):
    """JPEG bytes with smooth shapes and some grain, which decode like a photograph's."""
    from PIL import Image

    coarse = Image.fromarray(rng.integers(0, 256, (height // 16, width // 16, 3), np.uint8))
    pixels = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC), np.int16)
    pixels = (pixels + rng.integers(-12, 12, (height, width, 1), np.int16)).clip(0, 255).astype(np.uint8)
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", quality=88)
    return stream.getvalue()


class Workload:
    batch_size = 32
    length = 0
    warms_up_for_an_epoch = False

    def __len__(self):
        return self.length

    def __getstate__(self):
        return {}  # Peers that pickle the dataset must not copy its data.

    def fetch(self, indices):
        samples = [self[index] for index in indices.tolist()]
        return tuple(
            np.stack(f) if isinstance(f[0], np.ndarray) else np.array(f) for f in zip(*samples, strict=True)
        )

    def for_ringfeed(self):
        return self

    def options(self):
        """Further arguments for ringfeed's loaders."""
        return {}


class Mapped(Workload):
    """Rows of .npy files in one folder."""

    folder = ""

    def fields(self):
        """(name, row shape, dtype) for each file."""
        raise NotImplementedError

    def paths(self):
        return [stored_array(f"{self.folder}/{n}.npy", (self.length, *s), t, 11) for n, s, t in self.fields()]

    @cached_property
    def arrays(self):
        return [mapped(path) for path in self.paths()]

    def __getitem__(self, index):
        return tuple(np.array(array[index]) for array in self.arrays)

    def fetch(self, indices):
        return tuple([array[indices] for array in self.arrays])

    def for_ringfeed(self):
        return ringfeed.NpyDataset(self.paths()[0].parent)


class Puzzles(Mapped):
    folder, length, batch_size = "puzzles", 1_000_000, 768

    def fields(self):
        return [("all__inputs", (81,), np.int64), ("all__labels", (81,), np.int64)]

    def __getitem__(self, index):
        return tuple([array[index].astype(np.int32) for array in self.arrays])

    fetch = __getitem__

    def for_ringfeed(self):
        return ringfeed.PuzzleDataset(self.paths()[0].parent)


class Tabular(Mapped):
    folder, length = "tabular", 1_000_000

    def fields(self):
        return [("x", (10,), np.float32), ("y", (), np.int64)]


class FewPuzzles(Puzzles):
    folder, length = "few-puzzles", Puzzles.length // 10


class LongTable(Tabular):
    folder, length = "long-table", Tabular.length * 10


class TabularInMemory(Tabular):
    @cached_property
    def arrays(self):
        return [np.load(path) for path in self.paths()]

    def for_ringfeed(self):
        return ringfeed.ArrayDataset(*self.arrays)


class Images(Mapped):
    folder, length, batch_size = "images", 8192, 128

    def fields(self):
        return [("image", (224, 224, 3), np.uint8), ("label", (), np.int64)]


class Tokens(Workload):
    tokens, window = 200_000_000, 1024
    length = (tokens - 1) // window

    def path(self):
        return stored_array("tokens.npy", (self.tokens,), np.uint16, 50_257)

    @cached_property
    def windows(self):
        return np.lib.stride_tricks.sliding_window_view(mapped(self.path()), self.window + 1)[:: self.window]

    def __getitem__(self, index):
        rows = self.windows[index]
        return rows[..., :-1].astype(np.int64), rows[..., 1:].astype(np.int64)

    fetch = __getitem__

    def for_ringfeed(self):
        return ringfeed.TokenDataset(self.path(), self.window)


class Augment(Workload):
    """Crop, flip and scale to 3 x 32 x 32, in a Python `__getitem__` that draws from NumPy's generator."""

    length, batch_size = 50_000, 128

    @cached_property
    def images(self):
        return mapped(stored_array("augment.npy", (self.length, 3, 40, 40), np.uint8))

    def __getitem__(self, index):
        draw = int(np.random.random() * 162)
        top, left = draw % 9, draw // 9 % 9
        crop = self.images[index, :, top : top + 32, left : left + 32]
        return (crop[:, :, ::-1] if draw >= 81 else crop).astype(np.float32) * (1 / 255), index % 10


class Jpeg(Workload):
    """Decode 500 x 375 and resize to 224 x 224, in a Python `__getitem__`."""

    length, batch_size = 4096, 64
    folder, files, size = "jpeg", 256, (500, 375)

    @cached_property
    def paths(self):
        def write(path, rng):
            path.write_bytes(photo(rng, *self.size))

        return [stored(f"{self.folder}/class{n % 4}/{n}.jpg", write) for n in range(self.files)]

    def __getitem__(self, index):
        from PIL import Image

        with Image.open(self.paths[index % self.files]) as image:
            return np.array(image.convert("RGB").resize((224, 224))), index % 10


class JpegCached(Jpeg):
    length, warms_up_for_an_epoch = 2048, True

    def for_ringfeed(self):
        return ringfeed.Cache(self)


class Photos(Jpeg):
    """1,600 x 1,200 photos, through ImageFolder."""

    length, batch_size = 256, 16
    folder, size = "photos", (1600, 1200)

    def for_ringfeed(self):
        return ringfeed.ImageFolder(self.paths[0].parents[1], size=(224, 224))


class Parquet(Tabular):
    """The peers read the table into NumPy arrays first."""

    def for_ringfeed(self):
        import pyarrow as pa
        import pyarrow.parquet as pq

        def write(path, rng):
            x, y = self.arrays
            pq.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), 10), "y": y}), path)

        return ringfeed.ParquetDataset(stored("tabular.parquet", write))


class Text(Tokens):
    """The peers get the text already tokenised."""

    tokens, window = 5_000_000, 256
    length = (tokens - 1) // window

    def path(self):
        return stored_array("words.npy", (self.tokens,), np.uint16, 20_000)

    def for_ringfeed(self):
        def write(path, rng):
            path.write_text(" ".join(f"w{word}" for word in mapped(self.path()).tolist()))

        path = stored("words.txt", write)
        return ringfeed.TextDataset(path, ringfeed.Vocabulary.from_file(path), self.window)


class Mixed(Tabular):
    """Two halves of the table, through Subset and Mix. The peers read it plainly."""

    def for_ringfeed(self):
        return ringfeed.Mix(ringfeed.random_split(super().for_ringfeed(), [0.5, 0.5]), [3, 1])


class Weighted(Tabular):
    """The peers read the table plainly."""

    def options(self):
        return {"weights": 1.0 + self.arrays[1]}


class Ragged(Workload):
    """Sentences of 1 to 200 tokens, padded to the longest of each batch."""

    length = 200_000

    @cached_property
    def tokens(self):
        return mapped(Text().path())

    def __getitem__(self, index):
        return (self.tokens[index : index + 1 + index * 7919 % 200],)

    def fetch(self, indices):
        rows = [self[index][0] for index in indices.tolist()]
        batch = np.zeros((len(rows), max(map(len, rows))), np.uint16)
        for out, row in zip(batch, rows, strict=True):
            out[: len(row)] = row
        return (batch,)

    def options(self):
        return {"collate_fn": ringfeed.Pad()}


class Uneven(Workload):
    """One sample in fifty costs a hundred times as much as the others."""

    length = 20_000

    def __getitem__(self, index):
        return np.full(16, sum(range(200_000 if index % 50 == 0 else 2000)), np.float32), index


class Tiny(Workload):
    """A hundred rows from a Python `__getitem__`, so that the turn of the epoch is all that counts."""

    length = 100

    def __getitem__(self, index):
        return np.full(10, index, np.float32), index


def rows(name, length, batch_size, *fields):
    attributes = {"folder": name, "length": length, "batch_size": batch_size, "fields": lambda self: fields}
    return type(name, (Mapped,), {**attributes, "__module__": __name__})


TinyFile = rows("TinyFile", 100, 32, ("x", (10,), np.float32), ("y", (), np.int64))
Scalars = rows("Scalars", 10_000_000, 4096, ("x", (), np.float32))
Singles = rows("Singles", 1_000_000, 1, ("x", (16,), np.float32))
Volumes = rows("Volumes", 96, 2, ("x", (10_000_000,), np.uint8))
Columns = rows("Columns", 500_000, 256, *((f"f{n:02}", (n % 3 + 1,), np.float32) for n in range(30)))

HEADLINE = {
    "puzzles": Puzzles,
    "tabular": Tabular,
    "tokens": Tokens,
    "images": Images,
    "augment": Augment,
    "jpeg": Jpeg,
}
WIDE = {
    "tabular, in memory": TabularInMemory,
    "batch 1": Singles,
    "4-byte rows, batch 4,096": Scalars,
    "10 MB rows": Volumes,
    "30 fields": Columns,
    "100 rows, file": TinyFile,
    "100 rows, Python": Tiny,
    "uneven costs": Uneven,
    "text": Text,
    "Parquet": Parquet,
    "Mix": Mixed,
    "weights": Weighted,
    "Pad": Ragged,
    "ImageFolder": Photos,
    "jpeg, Cache": JpegCached,
}
WORKLOADS = HEADLINE | WIDE | {"puzzles, a tenth": FewPuzzles, "tabular, tenfold": LongTable}


def served():
    """For `ringfeed serve workloads:served`."""
    return WORKLOADS[os.environ["WORKLOAD"]]().for_ringfeed()
