import pickle
import shutil
import sys

import numpy as np
import pytest

from ringfeed_shared.datasets.compose import Subset
from ringfeed_shared.datasets.images import ImageFolder
from ringfeed_shared.datasets.transform import Map
from ringfeed_shared.errors import DatasetChangedError, DatasetError, SourceNotFoundError
from ringfeed_shared.extras import require

Image = pytest.importorskip("PIL.Image")
ImageOps = pytest.importorskip("PIL.ImageOps")


def gradient(height=90, width=150):
    y, x = np.mgrid[:height, :width]
    return Image.fromarray(np.dstack([y * 255 // height, x * 255 // width, x * 0 + 99]).astype(np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def assert_close(pixels, image, tolerance=3):
    assert pixels.dtype == np.uint8 and pixels.shape == (image.height, image.width, 3)
    assert np.abs(pixels.astype(int) - np.asarray(image.convert("RGB"))).mean() <= tolerance


@pytest.fixture
def pets(tmp_path):
    root = tmp_path / "my pets é"
    for name in ("dog/b.JPG", "dog/more/a.Png", "cat/z.jpeg", "cat/._z.jpeg", ".cache/a.png", "top.png"):
        save(gradient(), root / name)
    (root / "cow").mkdir()
    (root / "cat" / "notes.txt").write_text("stray")
    return root


def test_folders_are_classes_and_stray_files_are_passed_over(pets):
    images = ImageFolder(pets, size=(8, 12))
    assert images.classes == images.metadata["classes"] == ["cat", "cow", "dog"]
    assert [images.locate(i) for i in range(3)] == [
        str(pets / name) for name in ("cat/z.jpeg", "dog/b.JPG", "dog/more/a.Png")
    ]
    batch = images.read(np.arange(len(images))).batch()
    assert batch["label"].tolist() == images.labels.tolist() == [0, 2, 2]
    assert np.array_equal(batch["image"][2], images[-1]["image"]) and images[0]["image"].flags.writeable
    assert ImageFolder(pets, classes=["dog", "cat"]).labels.tolist() == [1, 0, 0]
    assert ImageFolder(pets, classes=np.array(["dog", "cat"])).labels.tolist() == [1, 0, 0]
    assert ImageFolder(pets / "cat").classes == ["cat"]
    assert Subset(images, [0]).frozen and not Map(images, dict).frozen


@pytest.mark.parametrize("size", [None, (20, 30)])
@pytest.mark.parametrize(
    "name", ["1.png", "L.jpg", "LA.png", "P.png", "P.gif", "RGBA.png", "CMYK.jpg", "CMYK.tif", "RGB.webp"]
)
def test_every_mode_becomes_rgb(tmp_path, name, size):
    path = save(gradient().convert(name.split(".")[0]), tmp_path / "a" / name)
    with Image.open(path) as image:
        expected = image.convert("RGB").resize(size[::-1] if size else image.size, Image.Resampling.BILINEAR)
    assert_close(ImageFolder(tmp_path, size)[0]["image"], expected)


@pytest.mark.filterwarnings("error")
def test_a_palette_with_transparency_is_read_quietly(tmp_path):
    image = gradient().convert("P")
    save(image, tmp_path / "a.png", transparency=bytes(range(200)))
    assert_close(ImageFolder(tmp_path)[0]["image"], image, 0)


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.png", "<u2"), ("a.tif", ">u2"), ("a.tif", "i4"), ("a.tif", "f4")]
)
def test_deep_pixels_are_scaled_not_clipped(tmp_path, name, dtype):
    grey = gradient().convert("L")
    save(
        Image.fromarray((np.asarray(grey) * (1 / 255 if dtype == "f4" else 257.0)).astype(dtype)),
        tmp_path / name,
    )
    assert_close(ImageFolder(tmp_path)[0]["image"], grey, 0)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    stored = gradient()
    stored.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(stored)
    save(gradient(), tmp_path / f"a.{suffix}", exif=stored.getexif())
    assert_close(ImageFolder(tmp_path)[0]["image"], upright)
    assert_close(ImageFolder(tmp_path, (20, 32))[0]["image"], upright.resize((32, 20)))
    assert_close(ImageFolder(tmp_path, (20, 16), crop=True)[0]["image"], ImageOps.fit(upright, (16, 20)))


def test_a_large_jpeg_is_decoded_at_a_reduced_size(tmp_path, monkeypatch):
    save(gradient(803, 1001), tmp_path / "a.jpg")
    sizes, resize = [], Image.Image.resize
    monkeypatch.setattr(
        Image.Image, "resize", lambda im, *a, **k: sizes.append(im.size) or resize(im, *a, **k)
    )
    assert_close(ImageFolder(tmp_path, 100)[0]["image"], gradient(100, 100))
    assert sizes == [(126, 101)]


@pytest.mark.parametrize("keep", [0, 900])
def test_a_damaged_image_is_named(pets, keep):
    path = pets / "dog" / "b.JPG"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(DatasetError, match=r"Cannot decode .*b\.JPG"):
        ImageFolder(pets, 8)[1]


def test_a_changed_or_missing_file_is_noticed(pets):
    images = ImageFolder(pets, 8)
    save(gradient(10, 10), pets / "cat" / "z.jpeg")
    (pets / "dog" / "b.JPG").unlink()
    for index in (0, 1):
        with pytest.raises(DatasetChangedError):
            images[index]


def test_bad_arguments_are_refused(pets):
    with pytest.raises(SourceNotFoundError):
        ImageFolder(pets / "horse")
    with pytest.raises(DatasetError, match="no images"):
        ImageFolder(pets / "cow")
    with pytest.raises(DatasetError, match="'dog', which is not in classes"):
        ImageFolder(pets, classes=["cat"])
    with pytest.raises(ValueError, match="must be a list"):
        ImageFolder(pets, classes={"cat", "cow", "dog"})
    with pytest.raises(ValueError, match="size"):
        ImageFolder(pets, (3, 224, 224))


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    (tmp_path / "a" / "class").mkdir(parents=True)
    (tmp_path / "a" / "class" / "x.ppm").write_bytes(b"P6 1 1 255 abc")
    images = ImageFolder(tmp_path / "a", 2)
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    assert images.fingerprint == ImageFolder(copy, 2).fingerprint == "b86f9bc5fd8a7282333f84fa"
    assert pickle.loads(pickle.dumps(images))[0]["image"].tobytes() == b"abc" * 4
    (copy / "class" / "x.ppm").write_bytes(b"P6 1 1 255 abd")
    assert ImageFolder(copy, 2).fingerprint != images.fingerprint


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError, match=r"ringfeed\[images\]"):
        require("PIL.Image", "images")
