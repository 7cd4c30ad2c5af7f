"""Not run: `position_coupling` at the size of Cho et al. 2024, arXiv 2405.20671.

The values are pieced together from the scripts of HanseulJo/position-coupling (commit b9cad94). The
authors' block has a gated GELU and RMS norms on both sides of each sublayer, and their learning
rate decays to a tenth. Ours has a ReLU and one layer norm, and the learning rate decays to 0.
"""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.task = "decimal_addition(reverse_input=False)"
    config.model = {"kind": "decoder", "layers": 1, "width": 512, "heads": 4}
    config.model.update(dropout=0.0, norm="pre")
    config.train = {"steps": 50_000, "batch_size": 1000, "max_length": 30}
    config.train.update(learning_rate=1e-4, schedule="cosine", warmup_steps=500, beta2=0.95)
    config.eval = {"lengths": list(range(5, 201, 5)), "examples": 1024}
    config.sweep = {
        "encoding": ["coupled(max_position=202)", "shifted(max_offset=511)+learned", "none"],
        "seed": list(range(8)),
    }
    return config
