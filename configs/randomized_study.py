"""The randomized-encodings study: 15 tasks x 11 encodings x 3 learning rates x 10 seeds.

Ruoss et al. 2023, arXiv 2305.16843, with the behaviour of its released code (commit e8c6474),
defects included. Not confirmed by that code or the paper's abstract:

- 1,000,000 steps and 10 seeds. They are those of the parent study, arXiv 2207.02098.
- The three learning rates and the test lengths up to 500. They are the parent study's too, and
  later papers report them for this one.
- The size of the plain learned table. Any size from 1,500 up gives the same model.
- Whether the paper's runs had the released code's `clamp_right` defect.
"""

import ml_collections

TASKS = [
    "even_pairs",
    "modular_arithmetic",
    "parity_check",
    "cycle_navigation",
    "stack_manipulation",
    "reverse_string",
    "modular_arithmetic_brackets",
    "solve_equation",
    "duplicate_string",
    "missing_duplicate_string",
    "odds_first",
    "binary_addition",
    "binary_multiplication",
    "compute_sqrt",
    "bucket_sort",
]
ENCODINGS = [
    "none",
    "sinusoidal",
    "learned",
    "transformer_xl",
    "alibi(half_step=True)",
    "rope",
    "randomized+sinusoidal",
    "randomized+learned",
    "randomized(per_layer=True, distances=True, clamp_right=True)+transformer_xl",
    "randomized(per_layer=True, distances=True)+alibi(half_step=True)",
    "randomized(per_layer=True)+rope",
]


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.model = {"kind": "encoder", "layers": 5, "width": 64, "heads": 8, "dropout": 0.1}
    config.train = {
        "steps": 1_000_000,
        "batch_size": 128,
        "max_length": 40,
    }
    # The released code leaves dropout on while it evaluates.
    config.eval = {"lengths": list(range(1, 501)), "examples": 512, "dropout": True}
    config.sweep = {
        "task": TASKS,
        "encoding": ENCODINGS,
        "train": {"learning_rate": [1e-4, 3e-4, 5e-4]},
        "seed": list(range(10)),
    }
    return config
