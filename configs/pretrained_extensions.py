"""Every context extension that fits Pythia-70M, at 4 times its trained length.

Write the text first: bible -l100000 Gen1:1-Rev22:21 | head -c 2031063 > kjv.txt
"""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.task = "text(path='kjv.txt', validation_share=0.5, test_share=0.5)"
    config.train = {"steps": 0}
    config.train.start_from = "hf:EleutherAI/pythia-70m@a39f36b100fe8a5377810d56c3f4789b9c53ac42"
    config.eval = {"lengths": [8192], "tokens": 8192, "splits": ["test"]}
    config.eval.extensions = [
        *(f"{name}(factor=4)" for name in ("linear", "ntk", "yarn", "llama3")),
        *("dynamic_ntk", "abf", "entropy_abf", "giraffe", "attention_buckets", "ms_poe"),
        *("self_extend(group=8)", "rerope", "hirope", "string", "gali", "sliding_window"),
        # These search on validation text, with the least budget that they take.
        "longrope(factor=4, examples=1, population=4, rounds=1)",
        "attention_alignment(factor=2, examples=1)",
        "head_temperature(factor=2, examples=1, steps=0)",
    ]
    return config
