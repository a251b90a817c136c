"""Where images come from: digits, Fashion-MNIST, or an ImageNet-style folder."""

import dataclasses
import gzip
import hashlib
import os
import unicodedata
import urllib.request
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from examples.common.run import UsageError, write_atomically


@dataclasses.dataclass(frozen=True)
class Split:
    images: np.ndarray | list[str]
    """Grey uint8 pixels of shape (n, height, width), or file names."""
    labels: np.ndarray
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, index: int, channels: int) -> Image.Image:
        item = self.images[index]
        if isinstance(item, str):
            return read_image(item, channels)
        image = Image.fromarray(item)
        return image if channels == 1 else image.convert("RGB")

    def fingerprint(self) -> str:
        """Changes when an image is added, removed, renamed or relabelled."""
        digest = hashlib.sha256(self.labels.astype("<i4").tobytes())
        if isinstance(self.images, np.ndarray):
            digest.update(self.images.tobytes())
        else:
            digest.update(os.fsencode("/".join(map(os.path.basename, self.images))))
        return f"{len(self)} images, sha256 {digest.hexdigest()[:16]}"


def load(name: str) -> tuple[Split, Split]:
    """The training and held-out splits of "digits", "fashion_mnist" or a folder."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    root = _existing_folder(name)
    held_out = _held_out_folder(root)
    if not (root / "train").is_dir() or held_out is None:
        raise UsageError(
            f"{root} must hold train/ and val/ (or validation/, valid/, test/), "
            "each with one folder of images per class."
        )
    train, test = _list_folder(root / "train"), _list_folder(held_out)
    if train.classes != test.classes:
        raise UsageError(
            f"The classes differ between the splits of {root}. "
            f"Only in train: {sorted({*train.classes} - {*test.classes})}. "
            f"Only in {held_out.name}: {sorted({*test.classes} - {*train.classes})}."
        )
    return train, test


def load_held_out(name: str) -> Split:
    """As `load`, but needs no train/, and also takes the held-out folder itself."""
    if name in _BUILT_IN:
        return load(name)[1]
    root = _existing_folder(name)
    return _list_folder(_held_out_folder(root) or root)


def digits() -> tuple[Split, Split]:
    """scikit-learn's 1,797 digits of 8x8 pixels. Every fifth is held out."""
    from sklearn.datasets import load_digits  # Slow to import.

    raw = load_digits()
    images = np.rint(raw.images * 255 / 16).astype(np.uint8)
    held_out = np.arange(len(images)) % 5 == 0
    classes = tuple("0123456789")
    return (
        Split(images[~held_out], raw.target[~held_out], classes),
        Split(images[held_out], raw.target[held_out], classes),
    )


FASHION_DEBIAN = Path("/usr/share/datasets/fashion-mnist")
FASHION_URL = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
# Of the unpacked files, because Debian packs them anew.
FASHION_SHA256 = {
    "t10k-images-idx3-ubyte.gz": (
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b"
    ),
    "t10k-labels-idx1-ubyte.gz": (
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34"
    ),
    "train-images-idx3-ubyte.gz": (
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888"
    ),
    "train-labels-idx1-ubyte.gz": (
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9"
    ),
}
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def fashion_mnist() -> tuple[Split, Split]:
    """Zalando's 60,000 + 10,000 grey images of 28x28 pixels."""

    def split(prefix: str) -> Split:
        images = _fashion_file(f"{prefix}-images-idx3-ubyte.gz")
        labels = _fashion_file(f"{prefix}-labels-idx1-ubyte.gz")
        return Split(
            np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28),
            np.frombuffer(labels, np.uint8, offset=8).astype(np.int32),
            _FASHION_CLASSES,
        )

    return split("train"), split("t10k")


def _fashion_file(name: str) -> bytes:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cached = cache / "optax_clip" / "fashion_mnist" / name
    for path in (FASHION_DEBIAN / name, cached):
        if path.exists():
            return _unpack(path.read_bytes(), name, str(path))
    url = f"{FASHION_URL}/{name}"
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            packed = response.read()
    except OSError as error:
        raise UsageError(
            f"Could not download {url}: {error}. Put that file in {cached.parent}, "
            "or install Debian's dataset-fashion-mnist."
        ) from None
    content = _unpack(packed, name, url)
    write_atomically(cached, packed)
    return content


def _unpack(packed: bytes, name: str, origin: str) -> bytes:
    try:
        content = gzip.decompress(packed)
    except (OSError, EOFError, zlib.error):
        content = b""
    if hashlib.sha256(content).hexdigest() != FASHION_SHA256[name]:
        raise UsageError(f"{origin} is damaged: it fails its SHA-256 checksum.")
    return content


_BUILT_IN = {"digits": digits, "fashion_mnist": fashion_mnist}
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_SUFFIXES = {s for s, kind in Image.registered_extensions().items() if kind in _FORMATS}


def _existing_folder(name: str) -> Path:
    if not (path := Path(name).expanduser()).is_dir():
        raise UsageError(f"data={name!r} is not a folder, nor one of {[*_BUILT_IN]}.")
    return path


def _held_out_folder(root: Path) -> Path | None:
    paths = (root / name for name in ("val", "validation", "valid", "test"))
    return next((path for path in paths if path.is_dir()), None)


def _list_folder(root: Path) -> Split:
    def is_visible(path: Path) -> bool:
        parts = path.relative_to(root).parts
        return not any(p.startswith(".") or p in ("__MACOSX", "@eaDir") for p in parts)

    # macOS and Linux spell accents differently.
    folders = sorted(
        (unicodedata.normalize("NFC", path.name), path)
        for path in root.iterdir()
        if path.is_dir() and is_visible(path)
    )
    if not folders:
        raise UsageError(f"{root} has no class folders: expected {root}/CLASS/IMAGE.")
    images: list[str] = []
    labels: list[int] = []
    for label, (_, folder) in enumerate(folders):
        files = sorted(
            str(path)
            for path in folder.rglob("*")
            if path.suffix.lower() in _SUFFIXES and is_visible(path)
        )
        if not files:
            raise UsageError(f"The class folder {folder} holds no images.")
        images += files
        labels += [label] * len(files)
    return Split(images, np.array(labels), tuple(name for name, _ in folders))


class UnreadableImage(UsageError):
    """Its message is the file's name and the reason."""


def read_image(path: str | Path, channels: int) -> Image.Image:
    """Decodes by content, not suffix, to upright 8-bit grey or RGB on white."""
    try:
        with Image.open(path, formats=_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):  # `convert` would saturate these.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("L" if channels == 1 else "RGB")
    except Exception as error:  # Pillow's decoders raise errors of many types.
        is_unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = "not an image" if is_unknown else error
        raise UnreadableImage(f"{path}: {reason}") from error
