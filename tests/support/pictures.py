"""Small data sets of images, in each of the forms that `images` reads."""

import gzip
import io
import struct
import tarfile
import zlib

import numpy as np
from PIL import Image

from pe_research.tasks import View


def noise(count, *shape, seed=0):
    return np.random.default_rng(seed).integers(1, 256, (count, *shape), np.uint8)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file, format, **options)
    return file.getvalue()


def deep_png(image):
    """Pillow writes no 16-bit PNG of two, three or four channels."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width, channels = image.shape
    header = struct.pack(">IIBB3x", width, height, 16, {2: 4, 3: 2, 4: 6}[channels])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in image))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def deep_tiff(image, is_compressed):
    """Nor a 16-bit colour TIFF."""
    data = image.astype("<u2").tobytes()
    data = zlib.compress(data) if is_compressed else data
    height, width, _ = image.shape
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 8}
    tags |= {277: 3, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + b"\x08\0" + entries + bytes(4)


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return str(root)


def classes(sizes, shape=(8, 8), seed=0):
    """Files of noise, by name, for {folder: how many}."""
    images = iter(noise(sum(sizes.values()), *shape, seed=seed))
    return {f"{name}/{n}.png": encoded(next(images)) for name in sizes for n in range(sizes[name])}


def idx_files(images, labels, training):
    def idx(array):
        header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
        return gzip.compress(header + array.astype(np.uint8).tobytes(), mtime=0)

    parts = {"train": slice(training), "t10k": slice(training, None)}
    files = {f"{name}-images-idx3-ubyte.gz": idx(images[part]) for name, part in parts.items()}
    files |= {f"{name}-labels-idx1-ubyte.gz": idx(labels[part]) for name, part in parts.items()}
    return files


def cifar_files(images, labels):
    """Six equal batches, of which the last is for tests."""
    records = [
        bytes([label]) + b"".join(image[..., colour].tobytes() for colour in range(3))
        for image, label in zip(images, labels, strict=True)
    ]
    names, size = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], len(records) // 6
    return {
        f"cifar-10-batches-bin/{name}.bin": b"".join(records[n * size : (n + 1) * size])
        for n, name in enumerate(names)
    }


def tar(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def view(shown=(8, 8), growth="resize", trained=(8, 8)):
    return View(trained, shown, 4, growth)


def pairs(images, labels):
    return [(x.tobytes(), int(y)) for x, y in zip(images, np.ravel(labels), strict=True)]


def examples(task, *streams, shape=(8, 8)):
    """Each image's bytes and label, for one pass over the streams, or over all three."""
    return [
        pair
        for stream in streams or ("train", "validation", "test")
        for pair in pairs(*task.batch(stream, 0, 0, task.count(stream), view(shape)))
    ]
