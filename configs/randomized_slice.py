"""A slice of `randomized_study` for a laptop: its model and batches, with a 500th of its steps."""

import ml_collections

ROPE = ["rope", "randomized(per_layer=True)+rope"]
TRANSFORMER_XL = [
    "transformer_xl",
    "randomized(per_layer=True, distances=True, clamp_right=True)+transformer_xl",
]
ENCODINGS = {"even_pairs": ROPE + TRANSFORMER_XL, "bucket_sort": ROPE}


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.model = {"kind": "encoder", "layers": 5, "width": 64, "heads": 8, "dropout": 0.1}
    config.train = {"steps": 2000, "batch_size": 128, "max_length": 40}
    config.eval = {"lengths": [10, 20, 30, 40, 50, 100, 200, 350, 500], "dropout": True}
    config.eval.update(examples=64, batch_size=16)
    config.engine = {"buckets": 10}  # So short a run would otherwise be mostly padding.
    cells = [(task, encoding) for task, own in ENCODINGS.items() for encoding in own]
    tasks, encodings = map(list, zip(*cells, strict=True))
    config.sweep = {
        "together": [{"task": tasks, "encoding": encodings}],
        "train": {"learning_rate": [1e-4, 3e-4, 5e-4]},
        "seed": list(range(5)),
    }
    return config
