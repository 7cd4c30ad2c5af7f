"""Shifted learned positions against none, trained to length 50 and tested to 150.

Huang et al. 2024, arXiv 2410.02140, with the recipe of lacoco-lab/length_generalization (commit
b39b743). Name a task as in `--config huang:majority`. Each range of 50 lengths has their 2,000 test
examples, but exactly 40 of each length. Our runs stop on validation data, and theirs on test data.
Our table starts truncated, and so 12% narrower. Their parity also has empty inputs.
"""

import ml_collections

# The task, the layers, heads and width, the tokens of an example of length 150, and the seeds.
TASKS = {
    "unique_copy": ("copy(form='distinct', alphabet=150, framed=True)", 2, 1, 64, 303, 3),
    "repeat_copy": ("copy(alphabet=2, framed=True)", 2, 4, 64, 303, 3),
    "sort": ("sort(form='distinct', values=150, framed=True)", 1, 1, 64, 303, 3),
    "binary_majority": ("majority(alphabet=2, uniform_count=True, framed=True)", 1, 1, 16, 154, 5),
    "majority": ("majority(framed=True)", 1, 1, 64, 154, 5),
    "parity": ("parity(uniform_count=True, framed=True)", 2, 4, 64, 154, 3),
}


def get_config(name: str = "unique_copy") -> ml_collections.ConfigDict:
    if name not in TASKS:
        raise ValueError(f"There is no task {name!r}. Choose from {', '.join(TASKS)}.")
    task, layers, heads, width, rows, seeds = TASKS[name]
    config = ml_collections.ConfigDict()
    config.task = task
    config.model = {"kind": "decoder", "block": "gpt2", "dropout": 0.0}
    config.model.update(layers=layers, heads=heads, width=width)
    config.train = {"steps": 30_000, "batch_size": 64, "max_length": 50}
    config.train.update(mixed_lengths=True, loss_per="token")
    config.train.update(optimizer="adamw", weight_decay=0.01, learning_rate=1e-3, schedule="linear")
    config.train.update(stop_at=1.0, validate_every=3000, validate_examples=2000)
    config.eval = {"lengths": list(range(1, 151)), "examples": 40, "splits": ["test"]}
    config.sweep = {
        "encoding": [f"shifted(max_position={rows})+learned(max_position={rows})", "none"],
        "seed": list(range(seeds)),
    }
    return config
