"""Frames of language models' runs, whose answers are planted."""

import math

from run_frames import run

WHOLE, SLIDING = "non_overlapping span=4096", "sliding stride=half span=4096"
BIGRAM = 3.4


def text(test=None, validation=None, *, protocol=WHOLE, extension="", positions=None, **changes):
    """As `run`, with bits per byte by length. `positions` has losses by (position, length)."""
    settings = {"task": "bible", "model": "decoder", "metric": "bits_per_byte", "chance": BIGRAM}
    settings |= {"train__min_length": 1, "train__max_length": 128, "eval__lengths": None}
    row, points = run(test, validation, protocol=protocol, **settings | changes)
    rows = []
    for point in (point for point in points if point["metric"] == "accuracy"):
        bits = point["value"]
        metrics = {"bits_per_byte": bits, "loss": bits * math.log(2), "perplexity": 2**bits}
        metrics["accuracy"] = 0.5
        rows += [point | {"metric": m, "value": v, "axis2": ""} for m, v in metrics.items()]
    for (position, length), loss in (positions or {}).items():
        place = {"axis": "position", "x": position, "axis2": "length", "x2": length}
        for metric, value in [("loss", loss), ("bits_per_byte", loss / math.log(2))]:
            rows.append(rows[0] | place | {"metric": metric, "value": value})
    return extend((row, rows), extension)


def extend(made, extension):
    row, points = made
    return row, [point | {"extension": extension} for point in points]
