"""Version 1 of the suite of `pe-research bench`: five abilities, tested to 8 times the length.

The first two seeds choose each task's learning rate, and the others are scored at it. Recorded rows
belong to these very settings, so a change goes in a new file. Name a tier as in `bench_v1:wider`:

- `other_seeds` is the suite again, and `wider` has four times the parameters.
- `search` has one rate and seeds of its own, for `pe-research search`.
- `unseen` has tasks and seeds that a search has not met, to test its winner on.
- `large` is for an accelerator. It has not been run, so its sizes are untried.
"""

import ml_collections

TIERS = ("standard", "other_seeds", "wider", "search", "unseen", "large")
# The task, its steps, its batch, and the share of the length at which a batch's lengths start.
# With None, every example has the full length.
TASKS = [
    ("copy(alphabet=16)", 1800, 16, 0),
    ("mqar(pairs=4, vocab=32, power=1)", 1000, 32, 0.5),
    ("flip_flop(separator=False)", 1000, 16, None),
    ("majority(alphabet=4)", 600, 32, 0),
    ("text(tfds='tiny_shakespeare')", 800, 32, None),
]
UNSEEN_TASKS = [
    ("selective_copy(alphabet=16, blanks=0.5)", 1800, 16, 0),
    ("passkey(digits=3)", 800, 32, 0),
    ("first_bit", 600, 32, 0),
    ("counting", 1500, 32, 0),
]
SEEDS = {"other_seeds": range(100, 107), "search": range(1000, 1009), "unseen": range(200, 207)}


def get_config(tier: str = "standard") -> ml_collections.ConfigDict:
    if tier not in TIERS:
        raise ValueError(f"There is no tier {tier!r}. Choose from {', '.join(TIERS)}.")
    config = ml_collections.ConfigDict()
    config.encoding = "rope"
    config.model = {"kind": "decoder", "block": "llama", "dropout": 0.0, "mlp_ratio": 2}
    config.model.update(layers=2, width=128 if tier == "wider" else 64, heads=4)
    length, scale, examples, rates = 32, 1, 128, [1e-3, 3e-3, 1e-2]
    if tier == "search":
        rates = [3e-3]
    if tier == "large":
        config.model.update(layers=6, width=256, heads=8)
        length, scale, examples, rates = 96, 8, 512, [3e-4, 1e-3, 3e-3]
    config.train = {"max_length": length, "optimizer": "adamw", "weight_decay": 0.01}
    config.train.update(beta2=0.98, schedule="cosine", warmup_steps=100)
    config.eval = {"lengths": [length * n for n in (1, 2, 4, 8)], "examples": examples}
    config.eval.update(teacher_forced=True, shifts=[])
    config.engine = {"buckets": 1}
    own = UNSEEN_TASKS if tier == "unseen" else TASKS
    tasks, steps, batches, shortest = zip(*own, strict=True)
    train = {"steps": [scale * n for n in steps], "batch_size": list(batches)}
    train |= {"min_length": [max(1, int((share or 0) * length)) for share in shortest]}
    train |= {"mixed_lengths": [share is not None for share in shortest]}
    train |= {"curriculum": ["fixed" if "flip_flop" in task else "uniform" for task in tasks]}
    config.sweep = {
        "together": [{"task": list(tasks), "train": train}],
        "train": {"learning_rate": rates},
        "seed": list(SEEDS.get(tier, range(7))),
    }
    return config
