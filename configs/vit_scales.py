"""Mixed RoPE against a learned table in a small ViT that trains on crops of many scales.

This is `fashion_mnist_paper` on Fashion-MNIST, with its block, crops and loss but none of its other
augmentation. The test resolutions go as far as the paper's, to 2.25 times the training one.
"""

import ml_collections

# The learning rates for each number of layers.
RATES = {1: [5e-3, 1.2e-2, 3e-2], 2: [2e-3, 5e-3, 1.2e-2, 3e-2], 4: [5e-3, 1.2e-2, 3e-2]}


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.task = "images(tfds='fashion_mnist')"
    config.model = {"kind": "vit", "patch": 7, "width": 64, "heads": 4}
    config.model.update(mlp_ratio=2, dropout=0.0, pool="class")
    # DeiT III's layer scale of 1e-4 is for deep models and long training.
    config.model.block = (
        "gpt2(mlp='gelu', norm_eps=1e-6, head_bias=True, layer_scale=0.1, init='normal')"
    )
    config.train = {"resolution": 28, "steps": 10_000, "batch_size": 64}
    config.train.update(min_crop_area=0.08, binary_loss=True)
    config.train.update(optimizer="muon", weight_decay=0.03, schedule="cosine", warmup_steps=100)
    config.eval = {"resolutions": [14, 21, 28, 35, 42, 49, 56, 63], "examples": 2000}
    config.eval.growth = ["resize"]
    layers = [depth for depth, own in RATES.items() for _ in own]
    rates = [rate for own in RATES.values() for rate in own]
    config.sweep = {
        "encoding": ["learned_2d", "rope_mixed"],
        "together": [{"model": {"layers": layers}, "train": {"learning_rate": rates}}],
        "seed": list(range(5)),
    }
    return config
