"""A slice of `randomized_study` for a laptop: its model and batches, with a 500th of its steps."""

import ml_collections

TASKS = ["even_pairs"]
ENCODINGS = [
    "rope",
    "randomized(per_layer=True)+rope",
    "transformer_xl",
    "randomized(per_layer=True, distances=True, clamp_right=True)+transformer_xl",
]


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.model = {"kind": "encoder", "layers": 5, "width": 64, "heads": 8, "dropout": 0.1}
    config.train = {"steps": 2000, "batch_size": 128, "max_length": 40}
    config.eval = {"lengths": [10, 20, 30, 40, 50, 100, 200, 350, 500], "dropout": True}
    config.eval.update(examples=64, batch_size=16)
    config.engine = {"buckets": 10}  # So short a run would otherwise be mostly padding.
    config.sweep = {
        "task": TASKS,
        "encoding": ENCODINGS,
        "train": {"learning_rate": [1e-4, 3e-4, 5e-4]},
        "seed": list(range(5)),
    }
    return config
