"""Folders, Fashion-MNIST's download, augmentation and the Grain pipelines."""

import dataclasses
import gzip
import hashlib
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from examples.common.run import UsageError
from examples.nfnet import augment, batches, data, images, messages
from examples.nfnet.augment import NO_AUGMENTATION, OPERATIONS, Augmentation
from examples.nfnet.recipe import PRESETS
from tests.examples.nfnet_helpers import TINY, write_folder

PLAIN = dataclasses.replace(PRESETS["small"], batch_size=4)
RGB = dataclasses.replace(PRESETS["F0"], batch_size=4, train_size=8, test_size=8)


def test_a_messy_folder(tmp_path):
    for split, form in [("train", "NFC"), ("validation", "NFD")]:
        folder = tmp_path / split / unicodedata.normalize(form, "crème brûlée")
        (folder / "more [1]").mkdir(parents=True)
        grey = Image.new("RGB", (9, 7), (100, 100, 100))
        grey.save(folder / "a.JPEG")
        grey.save(folder / "more [1]" / "é b.jpg")
        grey.save(folder / "png.JPEG", "PNG")
        grey.convert("L").save(folder / "grey.jpeg")
        grey.convert("CMYK").save(folder / "cmyk.jpg")
        grey.convert("RGBA").save(folder / "rgba.png")
        grey.quantize().save(folder / "palette.gif")
        Image.fromarray(np.full((7, 9), 100 * 257, np.uint16)).save(folder / "16.png")
        exif = Image.Exif()
        exif[0x0112] = 6  # Stored on its side.
        grey.resize((7, 9)).save(folder / "turned.jpg", exif=exif)
        for stray in ("._a.JPEG", ".DS_Store", "Thumbs.db", "notes.txt", "../list.csv"):
            (folder / stray).write_text("stray")
        for hidden in (folder / ".thumbnails", folder.parent / "__MACOSX"):
            hidden.mkdir()
            grey.save(hidden / "a.jpg")
    for split in data.load(str(tmp_path)):
        assert (split.classes, len(split)) == (("crème brûlée",), 9)
        for index in range(9):
            pixels = np.asarray(split.read(index, 3))
            np.testing.assert_allclose(pixels, np.full((7, 9, 3), 100), atol=2)


def names(split):
    return [Path(file).relative_to(Path(file).parents[1]) for file in split.images]


def test_a_single_folder_holds_out_a_share_of_each_class(tmp_path):
    folder = write_folder(tmp_path, train=20, val=0) / "train"
    for path in sorted((folder / "red").iterdir())[2:]:
        path.unlink()
    train, held_out = data.load(str(folder))
    assert np.bincount(train.labels).tolist() == [16, 1]
    assert np.bincount(held_out.labels).tolist() == [4, 1]
    assert {*train.images, *held_out.images} == {*map(str, folder.glob("*/*"))}
    assert np.bincount(data.load(str(folder), 0.99)[0].labels).tolist() == [1, 1]

    shutil.rmtree(tmp_path / "val")
    assert names(data.load(str(tmp_path))[1]) == names(held_out)
    moved = folder.rename(tmp_path / "elsewhere")
    assert names(data.load(str(moved))[1]) == names(held_out)


def test_both_sides_get_a_readable_image_of_each_class(tmp_path):
    folder = write_folder(tmp_path, train=2) / "train"
    for i in range(20):
        (folder / "red" / f"broken {i}.jpg").touch()
    for split in data.load(str(folder)):
        assert sum(name.match("red/?.JPEG") for name in names(split)) == 1
    (folder / "red" / "0.JPEG").unlink()
    with pytest.raises(UsageError, match=r"red needs two readable .* has 1.*broken"):
        data.load(str(folder))


def test_splits_are_told_from_classes_by_what_they_hold(tmp_path):
    write_folder(tmp_path, {"train": "red", "valid": "blue"})
    assert data.load(str(tmp_path / "train"))[0].classes == ("train", "valid")
    (tmp_path / "train").rename(tmp_path / "Training")
    (tmp_path / "val").rename(tmp_path / "Test")
    assert [*map(len, data.load(str(tmp_path)))] == [16, 6]


def test_files_that_are_not_read_are_named_and_counted(tmp_path):
    folder = write_folder(tmp_path) / "train"
    for name in ["loose.jpg", "red/scan", *(f"red/{i}.CR2" for i in range(5))]:
        (folder / name).touch()
    lines = messages.describe_ignored(data.load(str(folder))[0].ignored)
    assert [line.replace(f"{folder}/", "") for line in lines] == [
        "Ignored: 1 with no suffix (red/scan)",
        "Ignored: 5 with .cr2 (red/0.CR2, red/1.CR2, red/2.CR2 and 2 more)",
        "Ignored: 1 with .jpg (loose.jpg)",
    ]


def ignored_in(root, split):
    lines = messages.describe_ignored(split.ignored, split.unused_folders)
    return [line.replace(f"{root}/", "") for line in lines]


def test_what_lies_beside_the_splits_is_named_and_counted(tmp_path, monkeypatch):
    plain = [split.images for split in data.load(str(write_folder(tmp_path)))]
    (tmp_path / "loose.jpg").touch()
    (tmp_path / "notes").mkdir()
    shutil.copytree(tmp_path / "val", tmp_path / "test")
    expected = [
        "Ignored: the folder notes/ (images: 0)",
        "Ignored: the folder test/ (images: 6)",
        "Ignored: 1 with .jpg (loose.jpg)",
    ]
    train, held_out = data.load(str(tmp_path))
    assert [train.images, held_out.images] == plain
    assert ignored_in(tmp_path, train) == expected
    assert ignored_in(tmp_path, data.load_held_out(str(tmp_path))) == expected

    monkeypatch.setattr(images, "_MOST_COUNTED", 4)
    assert "test/ (images: 3 or more)" in data.load(str(tmp_path))[0].unused_folders[1]

    for name in ("val", "test"):
        shutil.rmtree(tmp_path / name)
    assert ignored_in(tmp_path, data.load(str(tmp_path))[0]) == expected[::2]


@pytest.mark.parametrize(("old", "new", "count"), [("", "eval", 6), ("red", "bus", 3)])
def test_images_beside_a_lone_train_are_ambiguous(tmp_path, old, new, count):
    (write_folder(tmp_path) / "val" / old).rename(tmp_path / new)
    shutil.rmtree(tmp_path / "val", ignore_errors=True)
    with pytest.raises(UsageError, match=rf"no val/.*{new}/ \(images: {count}\)"):
        data.load(str(tmp_path))


@pytest.mark.parametrize(
    ("remove", "cause"),
    [
        ("*", "has no class folders"),
        ("train/*", "holds val/, but no train/ with class folders"),
        ("val/*", "val has no class folders"),
        ("val/red/*", "red holds no images"),
        ("val/red", r"Only in train: \['red'\]. Only in val: \[\]"),
    ],
)
def test_bad_folders_are_named(tmp_path, remove, cause):
    for path in [*write_folder(tmp_path).glob(remove)]:
        (shutil.rmtree if path.is_dir() else type(path).unlink)(path)
    with pytest.raises(UsageError, match=cause):
        data.load(str(tmp_path))


def test_unreadable_images_are_replaced_in_training_and_named(tmp_path):
    write_folder(tmp_path)
    broken = tmp_path / "train/red/0.JPEG"
    broken.write_bytes(broken.read_bytes()[:-40])
    split, _ = data.load(str(tmp_path))
    recipe = dataclasses.replace(RGB, augment=NO_AUGMENTATION, batch_size=16)
    ((batch, skipped),) = batches.training_batches(split, recipe, range(1))
    assert {message.split(":")[0] for message in skipped} == {str(broken)}
    assert (batch.images[:, 0, 0].argmax(1) == 2 - 2 * batch.labels[:, 0]).all()

    for path in split.images:
        broken.replace(path)
        broken.write_text("")
    with pytest.raises(UsageError, match="No training image is readable"):
        list(batches.training_batches(split, recipe, range(1)))


@pytest.mark.parametrize("spelling", [".", "../a: b"])
def test_an_unreadable_image_counts_once_however_it_is_spelled(
    tmp_path, monkeypatch, capsys, spelling
):
    monkeypatch.chdir(root := write_folder(tmp_path / "a: b"))
    unreadable = messages.Unreadable(*data.load(spelling))
    unreadable.recall([f"{root}/train/red/0.JPEG: an older wording"])
    for split in ("train", "val"):
        unreadable.report(f"{Path(spelling, split, 'red/0.JPEG')}: cut: short")
    assert len(unreadable.messages) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "val/red/0.JPEG" in line


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """A folder in place of the publisher's site, with two images per split."""
    files = {
        "images-idx3": bytes(16) + bytes([7]) * 1568,
        "labels-idx1": bytes(8) + b"\3\4",
    }
    for prefix in ("train", "t10k"):
        for kind, content in files.items():
            name = f"{prefix}-{kind}-ubyte.gz"
            (tmp_path / name).write_bytes(gzip.compress(content))
            checksum = hashlib.sha256(content).hexdigest()
            monkeypatch.setitem(data.FASHION_SHA256, name, checksum)
    monkeypatch.setattr(data, "FASHION_URL", tmp_path.as_uri())
    monkeypatch.setattr(data, "FASHION_DEBIAN", tmp_path / "not installed")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


def test_fashion_mnist_is_downloaded_once(publisher):
    data.load("fashion_mnist")
    for path in publisher.glob("*.gz"):
        path.unlink()
    train, _ = data.load("fashion_mnist")
    np.testing.assert_array_equal(train.images, np.full((2, 28, 28), 7))
    assert train.labels.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b"other"), "checksum"),
        (b"<html>", "checksum"),
        (None, "download"),
    ],
    ids=["other", "html", "absent"],
)
def test_a_bad_download_is_not_kept(publisher, content, cause):
    path = publisher / "train-images-idx3-ubyte.gz"
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(UsageError, match=cause):
        data.load("fashion_mnist")
    assert not (publisher / "cache").exists()


def test_a_download_that_is_cut_off_is_named(publisher, cutting_server, monkeypatch):
    monkeypatch.setattr(data, "FASHION_URL", cutting_server)
    with pytest.raises(UsageError, match=r"ubyte\.gz: it was cut off"):
        data.load("fashion_mnist")
    assert not (publisher / "cache").exists()


@pytest.mark.skipif(not data.FASHION_DEBIAN.exists(), reason="needs Debian's package")
def test_debians_fashion_mnist():
    train, test = data.load("fashion_mnist")
    assert np.bincount(train.labels).tolist() == [6000] * 10
    assert test.images.shape == (10_000, 28, 28)


def numbered(count):
    """Image i has the label i and the grey level i."""
    levels = np.arange(count, dtype=np.uint8)
    images = np.tile(levels[:, None, None], (1, 8, 8))
    return data.Split(images, np.arange(count), tuple(map(str, levels)))


def joined(loaded):
    return batches.Batch(
        *map(np.concatenate, zip(*(b for b, _ in loaded), strict=True))
    )


def test_each_epoch_shows_every_image_once_in_a_new_order():
    labels = joined(batches.training_batches(numbered(10), PLAIN, range(5))).labels
    first, second = labels.reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == [*range(10)]
    assert first != second


def test_the_fast_path_is_the_slow_one(monkeypatch):
    fast = joined(batches.training_batches(numbered(10), PLAIN, range(1, 4)))
    monkeypatch.setattr(batches, "_needs_no_work", lambda *_: False)
    slow = joined(batches.training_batches(numbered(10), PLAIN, range(1, 4)))
    for a, b in zip(fast, slow, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.slow
def test_batches_depend_on_neither_start_nor_hosts_nor_workers():
    split, load = numbered(200), batches.training_batches
    recipe = dataclasses.replace(TINY, augment=Augmentation())
    whole = joined(list(load(split, recipe, range(4)))[2:])
    for host in range(2):
        share = joined(
            load(split, recipe, range(2, 4), host=host, hosts=2, workers=host)
        )
        for a, b in zip(share, whole, strict=True):
            np.testing.assert_array_equal(a, b[host::2])


def test_the_default_workers_respect_the_jobs_cores_and_the_memory(monkeypatch):
    folder = data.Split(["a.jpg"] * 10_000, np.zeros(10_000), ("a",))
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    assert batches.default_workers(folder, 64, 192) == 1
    monkeypatch.setattr(batches.joblib, "cpu_count", lambda: 96)
    assert batches.default_workers(folder, 4096, 192) == 7  # Of 2.2 GB each.
    assert batches.default_workers(numbered(200), 64, 192) == 0


def test_evaluation_shows_every_image_once_over_hosts():
    hosts = [
        joined(batches.evaluation_batches(numbered(11), PLAIN, 4, host=host, hosts=2))
        for host in range(2)
    ]
    assert [len(batch.images) for batch in hosts] == [6, 6]
    seen = [label for batch in hosts for label in batch.labels[batch.shares > 0]]
    assert sorted(seen) == [*range(11)]


def test_mixing_uses_each_source_once_and_labels_by_share():
    mixing = Augmentation(randaugment_layers=0)
    recipe = dataclasses.replace(PLAIN, augment=mixing, batch_size=120)
    batch = joined(batches.training_batches(numbered(240), recipe, range(1)))
    assert sorted(batch.labels.ravel()) == [*range(240)]
    np.testing.assert_allclose(
        batch.images.mean((1, 2, 3)), (batch.labels * batch.shares).sum(1), atol=0.501
    )
    levels = np.array([len(np.unique(image)) for image in batch.images])
    assert (levels[::2] == 1).all()  # MixUp
    assert (levels[1::2] == 2).mean() > 0.9  # CutMix
    # Beta(0.2, 0.2) has a standard deviation of 0.42, and a uniform one 0.29.
    assert batch.shares[::2, 0].std() == pytest.approx(0.42, abs=0.05)


def test_crops_keep_their_bounds():
    rng = np.random.default_rng(0)
    boxes = np.array([augment.random_box(500, 375, 192, 0.1, rng) for _ in range(500)])
    assert (boxes >= 0).all()
    assert (boxes[:, 2:] <= (500, 375)).all()
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    assert 0.099 < (width * height).min() / (500 * 375) < 0.11
    assert 0.74 < (width / height).min() < 0.77 < 1.3 < (width / height).max() < 1.34
    assert augment.random_box(7000, 70, 192, 0.1, rng) == (3470, 5, 3530, 65)


def test_half_are_flipped():
    image, rng = Image.fromarray(np.uint8([[0, 9], [0, 9]])), np.random.default_rng(0)
    flip = dataclasses.replace(NO_AUGMENTATION, flip=True)
    corners = [
        augment.training_view([image], 2, flip, 0, rng)[0][0, 0, 0] for _ in range(200)
    ]
    assert np.mean(corners) == pytest.approx(4.5, abs=1)


def test_evaluation_squashes_then_crops():
    ramp = np.tile(np.arange(240, dtype=np.uint8), (10, 1))
    pixels = augment.evaluation_view(Image.fromarray(ramp), 8, 4)
    expected = np.tile(np.arange(49.5, 200, 20), (8, 1))
    np.testing.assert_allclose(pixels[..., 0], expected, atol=1)


@pytest.mark.parametrize(("margin", "offset"), [(31, 16), (29, 14), (32, 16)])
def test_an_odd_margin_is_split_as_in_timm(margin, offset):
    ramp = np.tile(np.arange(8 + margin, dtype=np.uint8), (8 + margin, 1))
    assert augment.evaluation_view(Image.fromarray(ramp), 8, margin)[0, 0] == offset


def test_nf_resnet_keeps_the_aspect_ratio():
    pixels = np.random.default_rng(0).integers(256, size=(256, 401, 3), dtype=np.uint8)
    view = batches.held_out_pixels(Image.fromarray(pixels), PRESETS["nf_resnet50"])
    np.testing.assert_array_equal(view, pixels[16:240, 89:313])


PIXELS = np.random.default_rng(0).integers(50, 200, (128, 128, 3))


def operate(name, m, pixels=PIXELS):
    image = Image.fromarray(pixels.astype(np.uint8))
    return np.asarray(OPERATIONS[name](image, m, np.random.default_rng(0)))


@pytest.mark.parametrize(
    ("name", "m", "expected"),
    [
        ("invert", 0.5, 255 - PIXELS),
        ("posterise", 0.5, PIXELS // 64 * 64),
        ("solarise", 0.5, np.where(PIXELS >= 128, 255 - PIXELS, PIXELS)),
        ("solarise", 1.5, PIXELS),
        ("solarise_add", 1.5, np.where(PIXELS < 128, PIXELS + 165, PIXELS)),
        ("brightness", 1.0, 1.9 * PIXELS),
        ("contrast", 1.0, 64 + 1.9 * (PIXELS - 64)),
        ("colour", 0.5, PIXELS),
    ],
)
def test_pointwise_operations(name, m, expected):
    np.testing.assert_allclose(operate(name, m), np.clip(expected, 0, 255), atol=1.01)


def test_translation_fills_with_grey():
    for name, axis in [("translate_x", 0), ("translate_y", 1)]:
        assert (operate(name, 0.5) == 128).all((axis, 2)).sum() == 50


def test_all_sixteen_operations_change_colour_and_take_grey():
    assert len(OPERATIONS) == 16
    for name in OPERATIONS:
        assert (operate(name, 0.7) != PIXELS).any(), name
        assert operate(name, 3.0, PIXELS[..., 0]).shape == (128, 128)
