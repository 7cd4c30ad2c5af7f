"""The work that is compared with nanoGPT: its model for a CPU, on text of 65 characters."""

import random
from pathlib import Path
from typing import Any, NamedTuple

LAYERS, HEADS, WIDTH, SYMBOLS = 4, 4, 128, 65


class Shape(NamedTuple):
    context: int
    batch: int
    steps: int  # In one sample.
    dropout: float = 0.0

    def config(self, text: Path) -> dict[str, Any]:
        table = f"(max_position={self.context})" if self.context > 2048 else ""
        model = {"kind": "decoder", "block": "gpt2", "dropout": self.dropout}
        model |= {"layers": LAYERS, "heads": HEADS, "width": WIDTH}
        train = {"optimizer": "adamw", "weight_decay": 0.1, "beta2": 0.99}
        train |= {"max_length": self.context, "batch_size": self.batch}
        return {
            "task": f"text(path={str(text)!r}, tokenizer='characters', start_marker=False)",
            "encoding": f"learned{table}",
            "model": model,
            "train": train,
            "eval": {"lengths": [self.context], "tokens": self.context, "splits": ["test"]},
        }


SHORT, LONG, WINDOW = Shape(64, 12, 24), Shape(1024, 2, 5), Shape(8192, 1, 0)
# nanoGPT's recipe for a CPU has no dropout, and our default has some.
TRAINED = [SHORT, LONG, SHORT._replace(dropout=0.1), LONG._replace(steps=2, dropout=0.1)]


def write_text(file: Path) -> Path:
    """Speed does not depend on what it says. We add a 65th symbol, which ends a document."""
    file.write_text("".join(random.Random(0).choices(bytes(range(40, 104)).decode(), k=400_000)))
    return file
