"""Not run: `decoder_encodings` at the size of Kazemnejad et al. 2023, arXiv 2305.19466.

The model, the optimizer and the lengths are the paper's and its code's. It differs in this:

- Prompts are bare symbols, where the paper's are English, and every example is drawn afresh.
- Its polynomial decay of the learning rate is taken to be linear, and the dropout is our default.
- SCAN and PCFG are left out, as are the other forms of copying, reversing and sorting.
"""

import ml_collections

LONGEST = {
    "copy": 20,
    "reverse": 20,
    "addition": 8,
    "polynomial": 8,
    "sort": 8,
    "summation": 8,
    "parity": 8,
    "lego": 8,
}


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.model = {"kind": "decoder", "layers": 12, "width": 768, "heads": 12, "norm": "pre"}
    config.train = {"steps": 40_000, "batch_size": 64, "optimizer": "adamw", "weight_decay": 0.05}
    config.train.update(learning_rate=3e-5, schedule="linear", warmup_steps=2400)
    # All tasks share the lengths. The paper stops at 16 for those that are trained to 8.
    config.eval = {"lengths": list(range(1, 41)), "examples": 512}
    config.sweep = {
        "together": [{"task": list(LONGEST), "train": {"max_length": list(LONGEST.values())}}],
        "encoding": ["none", "t5", "alibi", "rope", "sinusoidal"],
        "seed": [0, 1, 2],
    }
    return config
