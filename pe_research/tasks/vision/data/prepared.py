"""The images and labels of a set that TFDS has prepared."""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from pe_research.errors import UsageError
from pe_research.tasks.data.tfds_sets import TfdsSet
from pe_research.tasks.vision.data import decoding
from pe_research.tasks.vision.data.source import Record, Samples

_HELD_OUT = ("test", "validation", "valid", "val")  # The first with labels is the test set.


class TfdsRecords:
    def __init__(self, name: str, folder: str) -> None:
        import tensorflow_datasets as tfds

        self.where, self._set = name, TfdsSet(folder)
        features, sizes = self._set.features, self._set.sizes
        keys: Any = self._set.info.supervised_keys or ()
        self._keys = keys = (
            keys if [type(key) for key in keys] == [str, str] else ("image", "label")
        )
        self._image: Any = features.get(keys[0], ())
        label: Any = features.get(keys[1])
        if not _is_picture(self._image) or not isinstance(label, tfds.features.ClassLabel):
            raise UsageError(
                f"The TFDS set {name} is not for image classification: it needs an image and a "
                f"class label, and has {list(features)}. Choose another."
            )
        if not sizes.get("train"):
            raise UsageError(f"The TFDS set {name} has no images in `train`. Choose another.")
        self.classes = label.names
        is_file = isinstance(self._image, tfds.features.Image)
        self._encoding = "file" if is_file else self._image.to_json_content().encoding

        # Some, such as ImageNet, keep their test labels secret.
        labelled = (s for s in _HELD_OUT if sizes.get(s) and self._records(s, [0])[0][1] >= 0)
        self._splits = ["train", *itertools.islice(labelled, 1)]
        self.skipped = [f"the split {split}" for split in sizes if split not in self._splits]
        self.training, self.stamp = sizes["train"], self._set.stamp
        self.count = sum(sizes[split] for split in self._splits)

    def _place(self, number: int) -> tuple[str, int]:
        if number < self.training:
            return "train", number
        return self._splits[1], number - self.training

    def read(self, numbers: Sequence[int]) -> list[Record]:
        records = []
        for split, places in itertools.groupby(map(self._place, numbers), lambda place: place[0]):
            records += self._records(split, [key for _, key in places])
        return records

    def _records(self, split: str, keys: list[int]) -> list[Record]:
        records = []
        for features in self._set.read(split, keys):
            image, label = (features[key] for key in self._keys)
            data = b"".join(image.bytes_list.value) or bytes(list(image.int64_list.value))
            records.append((data, label.int64_list.value[0]))
        return records

    def decode(self, data: bytes) -> Samples:
        if self._encoding == "file":
            is_float = self._image.np_dtype == np.float32
            return decoding.packed_floats(data) if is_float else decoding.samples(data)
        data = zlib.decompress(data) if self._encoding == "zlib" else data
        return np.frombuffer(data, np.uint8).reshape(*self._image.shape[:2], -1)

    def describe(self, number: int) -> str:
        split, key = self._place(number)
        return f"record {key} of {split} in {self._set.folder}"


def _is_picture(feature: Any) -> bool:
    import tensorflow_datasets as tfds

    if type(feature) is not tfds.features.Tensor:
        return isinstance(feature, tfds.features.Image)
    shape = tuple(feature.shape)
    is_whole = len(shape) >= 2 and None not in shape and shape[2:] in ((), (1,), (3,))
    return is_whole and feature.np_dtype == np.uint8
