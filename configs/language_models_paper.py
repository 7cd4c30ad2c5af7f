"""Not run: `language_models` at the size of the ALiBi paper, arXiv 2108.12409, on WikiText-103.

Save that corpus as `wikitext-103.txt`, and a tokenizer for it as `tokenizer.json`. The training
length, the test lengths and the four encodings are the paper's. Its model has 247 million
parameters; the shape, the optimizer and the steps here are our choice. It scores whole words, so
its perplexities cannot be set beside these. The extensions' own papers use models of 7 billion.
"""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.task = "text(path='wikitext-103.txt', tokenizer='tokenizer.json')"
    config.model = {"kind": "decoder", "layers": 16, "width": 1024, "heads": 8}
    config.model.update(norm="pre", dtype="bfloat16")
    config.train = {"max_length": 512, "steps": 100_000, "batch_size": 128}
    config.train.update(learning_rate=3e-4, schedule="cosine", warmup_steps=4000)
    config.eval = {"lengths": [512, 1012, 3512, 15512], "tokens": 200_000}
    config.eval.windows = ["non_overlapping", "sliding"]
    config.eval.extensions = [
        "linear(factor=32)",
        "ntk(factor=32)",
        "dynamic_ntk",
        "yarn(factor=8)",
        "yarn(factor=32)",
        "self_extend(group=64)",
        "rerope",
    ]
    config.sweep = {"encoding": ["rope", "t5", "alibi", "sinusoidal"], "seed": [0, 1, 2]}
    return config
