"""The neurons and the channels that track position."""

import numpy as np
import pandas as pd

from pe_research.analysis import diagnostics as measures
from pe_research.analysis.diagnostics.channels import INFORMATIVE, OUTLIER
from pe_research.inspection.charts import Chart, Finding, Heat, Lines, tidy
from pe_research.inspection.diagnostics.subject import Subject, listed, require

_SHOWN = 4
_TRACKS = 0.1  # The share of a channel's variance from which it is said to track position.


def positional_neurons(subject: Subject) -> Finding:
    neurons, names = subject.states["neurons"], subject.layer_names
    require(len(neurons) == len(names), "It needs an MLP in every layer.")
    scores = [measures.positional_neurons(layer) for layer in neurons]
    counts = [(layer.information > INFORMATIVE).sum() for layer in scores]
    best = [layer.information.nlargest(_SHOWN).index for layer in scores]
    rates = [(layer > 0).mean(0) for layer in neurons]
    table = _ranked(scores, "information", "layer", names)
    return Finding(
        "The mutual information between a neuron's firing and position, in nats, on shuffled "
        "inputs. A neuron fires if it is above 0. The second figure shows where each layer's top "
        "neurons fire, however weak.",
        {
            "": Lines(table, "rank", "information", line="layer", x_scale="log"),
            "-top": _curves(subject, rates, best, "firing_rate", "neuron", names),
        },
        f"Neurons above {INFORMATIVE} nats, of {neurons.shape[-1]}: {listed(names, counts, 'd')}.",
    )


def positional_channels(subject: Subject) -> Finding:
    stream, names = subject.states["stream"], subject.stream_names
    scores = [measures.positional_channels(layer, subject.coords) for layer in stream]
    shown, outliers = [], []
    for name, layer in zip(names, scores, strict=True):
        tracking = layer.index[layer.outlier & (layer.explained > _TRACKS)]
        # Outliers that track position come first, whatever else explains more.
        priority = layer.explained + layer.index.isin(tracking)
        shown.append(priority.nlargest(_SHOWN).index)
        if len(tracking):
            outliers.append(f"{name}: {', '.join(map(str, tracking))}")
    counts = [(layer.explained > _TRACKS).sum() for layer in scores]
    table, means = _ranked(scores, "explained", "stream", names), stream.mean(1)
    # A channel's constant part would take up the whole scale.
    excess = list(means - means.mean(1, keepdims=True))
    return Finding(
        "The share of each residual channel's variance that position explains, on shuffled "
        "inputs. The second figure shows the leading channels' mean at each position, less the "
        f"overall mean. An outlier is more than {OUTLIER:g} times as large as the median channel.",
        {
            "": Lines(table, "rank", "explained", line="stream", x_scale="log", y_range=(0, 1.02)),
            "-top": _curves(subject, excess, shown, "excess_mean", "channel", names),
        },
        f"Channels above {_TRACKS}, of {stream.shape[-1]}: {listed(names, counts, 'd')}. Outliers "
        f"among them: {'; '.join(outliers) or 'none'}.",
    )


def _ranked(scores: list[pd.DataFrame], by: str, column: str, names: list[str]) -> pd.DataFrame:
    layers = [layer.sort_values(by, ascending=False).reset_index() for layer in scores]
    table = pd.concat(layers, keys=names, names=[column, "rank"]).reset_index()
    return table.assign(rank=table["rank"] + 1)


def _curves(
    subject: Subject,
    curves: list[np.ndarray],
    chosen: list[pd.Index],
    value: str,
    unit: str,
    names: list[str],
) -> Chart:
    """The chosen columns of each layer's (T, channels) array."""
    tables = []
    for name, curve, numbers in zip(names, curves, chosen, strict=True):
        table = tidy({value: curve[:, numbers].T}, rank=range(1, len(numbers) + 1), index=None)
        axes = ["row", "column"] if subject.reader.grid else ["token"]
        table[axes] = subject.coords[table.pop("index")].astype(int)
        tables.append(table.assign(**{unit: numbers[table["rank"] - 1], "layer": name}))
    table = pd.concat(tables, ignore_index=True)
    if not subject.reader.grid:
        return Lines(table, "token", value, line=unit, across="layer", own_legends=True)
    signed = table[value].min() < 0
    return Heat(
        table,
        "column",
        "row",
        value=value,
        across="rank",
        down="layer",
        named_by=unit,
        scale="signed" if signed else "plain",
    )
