"""Not run: `flip_flop` with the headline models of CoPE (arXiv 2405.18719) and PaTH (2505.16381).

The first has 4 layers of width 256, and the second one layer of width 64. Both are trained here as
in the CoPE paper, since the PaTH paper gives no steps or learning rate. The dropout is not
confirmed.
"""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.task = "flip_flop"
    config.model = {"kind": "decoder", "dropout": 0.0, "norm": "pre"}
    config.train = {"steps": 10_000, "batch_size": 128, "max_length": 256, "curriculum": "fixed"}
    config.train.update(learning_rate=3e-4, schedule="linear")
    config.eval = {"lengths": [256], "examples": 4096}
    config.sweep = {
        "together": [{"model": {"layers": [4, 1], "width": [256, 64], "heads": [4, 2]}}],
        "encoding": ["rope", "cope", "path"],
        "seed": [0, 1, 2],
    }
    return config
