"""Not run: `passkey` with the model and the lengths of BAM, arXiv 2505.22842.

The size, steps, learning rate and weight decay are from ArthurSBianchessi/BAM. The authors train a
language model on web text and then ask it for the passkey in English. This trains on the task
itself.
"""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.task = "passkey"
    config.model = {"kind": "decoder", "layers": 12, "width": 768, "heads": 16}
    config.model.update(dropout=0.0, norm="pre", dtype="bfloat16")
    config.train = {"steps": 20_000, "batch_size": 1152, "max_length": 512}
    config.train.update(optimizer="adamw", weight_decay=0.1, beta2=0.95)
    config.train.update(learning_rate=1e-3, schedule="cosine")
    config.eval = {"lengths": [512 * times for times in (1, 4, 16, 64, 256, 500)], "examples": 64}
    config.sweep = {"encoding": ["bam", "alibi", "rope", "none"], "seed": [0, 1, 2]}
    return config
