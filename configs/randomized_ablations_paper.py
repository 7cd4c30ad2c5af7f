"""Not run: `randomized_ablations` with the model and the training of `randomized_study`.

That config says which of these settings are unconfirmed. The ranges, the task and the comparison
with and without the defect are our choice.
"""

import ml_collections

SCHEMES = [
    "max_position=1024",
    "max_position=2048",
    "max_position=8192",
    "sort=False",
    "per_layer=True, distances=True",
    "per_layer=True, distances=True, clamp_right=True",
]


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.task = "bucket_sort"
    config.train = {"steps": 1_000_000}
    config.eval = {"lengths": list(range(20, 501, 20)), "dropout": True}
    config.sweep = {
        "encoding": [f"randomized({options})+transformer_xl" for options in SCHEMES],
        "train": {"learning_rate": [1e-4, 3e-4, 5e-4]},
        "seed": list(range(10)),
    }
    return config
