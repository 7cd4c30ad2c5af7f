"""Ten ways to number text and frames in one sequence, tested on more frames and on larger ones."""

import ml_collections

# A base of 100 lets every pair rotate within so small a frame.
ENCODINGS = [
    "rope(base=100)",
    "mrope(base=100)",
    "mrope_interleaved(base=100)",
    "mhrope(base=100)",
    "vrope(base=100)",
    "hope(base=100)",
    "rope_reference(base=100)",
    "rope_spacetime(time_base=100)",
    "v2pe(halvings=2, delta=0.5)+rope(base=100)",
    "rope_dhr(tile_side=3)+rope(base=100)",
    "cca+rope(base=100)",
]


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.task = "frame_lookup"
    config.model = {"kind": "decoder", "layers": 2, "width": 64, "heads": 4}
    config.model.update(mlp_ratio=2, dropout=0.0, norm="pre")
    config.train = {"steps": 2000, "batch_size": 32, "max_length": 3}
    config.train.update(learning_rate=5e-3, schedule="cosine", warmup_steps=50)
    config.eval = {"lengths": [3, 5, 8], "shifts": [4, 5], "examples": 64, "splits": ["test"]}
    config.sweep = {"encoding": ENCODINGS, "seed": [0, 1, 2]}
    return config
