"""What the encoding does by itself, and how far back the model's output reaches."""

import numpy as np
import pandas as pd

from pe_research.analysis import diagnostics as measures
from pe_research.analysis.diagnostics.arrays import unit
from pe_research.inspection import interventions
from pe_research.inspection.charts import Chart, Finding, Heat, Lines, Scale, tidy
from pe_research.inspection.diagnostics.attention import by_offset
from pe_research.inspection.diagnostics.subject import Subject, finite, listed, require

_FLAT = 1e-4  # Less than this, or than this share of a large profile, is rounding.
_SPIKE = 100  # A value this many times the usual one would flatten the rest on a linear axis.
_TERMS = {
    "bias": "Bias is what the encoding adds to the logit, as a mean over real examples.",
    "similarity": "Similarity is the logit, without any bias, when every query and key is the "
    "head's mean query, so that only position sets them apart. That at offset 0 is subtracted.",
    "weight": "Weight is the attention weight that the encoding's replacement for the softmax "
    "gives such tokens.",
}


def bias_profile(subject: Subject) -> Finding:
    hooks = {"bias": ["bias"], "similarity": ["qkv", "dot", "logits"], "weight": ["weights"]}
    terms = [term for term in hooks if subject.overrides(*hooks[term])]
    require(terms, "The encoding does not act on the attention's logits.")
    reader, charts = subject.reader, dict[str, Chart]()
    found = reader.measure(interventions.profiles, reader.examples, subject.few, reader.rows)
    for term in terms:
        finite({term: found[term][found["visible"] & (found[term] != -np.inf)]})
        table = by_offset(subject, found[term], found["visible"], term)
        heads = table.groupby(["layer", "head"])[term]
        size = table[term].abs()
        if not (heads.max() - heads.min()).max() > _FLAT * max(size.max(), 1):
            continue
        scale: Scale = "symlog" if size.max() > _SPIKE * max(size.quantile(0.4), 1) else "linear"
        charts[f"-{term}"] = Lines(
            table, "offset", term, line="head", across="layer", y_scale=scale
        )
        if reader.grid:
            axes = "column_offset", "row_offset"
            heat = Heat(table, *axes, value=term, across="head", down="layer", scale="signed")
            charts[f"-{term}"] = heat
    require(charts, "What the encoding does to the logits is the same at every offset.")
    caption = " ".join(_TERMS[suffix[1:]] for suffix in charts)
    if "-bias" in charts and subject.overrides("logits"):
        caption += " This encoding also rewrites whole logits, and the bias is taken before that."
    return Finding(f"By the key's offset from the query. {caption}", charts)


def position_similarity(subject: Subject) -> Finding:
    reason = "The encoding adds no vector that depends on position to the tokens."
    require(subject.overrides("embed", "qk_input"), reason)
    reader, rows = subject.reader, subject.reader.rows
    added = finite(reader.measure(interventions.added_vectors, reader.examples, 1))["added"][0]
    names = ["input", *(f"before q and k, layer {n}" for n in subject.dims.attention_layers)]
    sites: dict[str, np.ndarray] = {}
    for name, vectors in zip(names, added[:, int(subject.dims.class_token) :], strict=True):
        is_new = not any(np.array_equal(unit(vectors), other) for other in sites.values())
        if is_new and np.ptp(vectors, axis=0).any():
            sites[name] = unit(vectors)
    require(sites, reason)
    stacked = np.stack(list(sites.values()))
    caption = "The cosine of the vectors that the encoding adds at two positions in an example."
    if not reader.grid:
        cosines = stacked[:, rows] @ stacked[:, rows].mT
        table = tidy({"cosine": cosines}, site=list(sites), token=rows, other_token=rows)
        chart = Heat(table, "other_token", "token", value="cosine", across="site", scale="signed")
        return Finding(caption, {"": chart})
    cells = stacked[0].reshape(*reader.grid, -1)
    down, across = (np.unique([0, side // 2, side - 1]) for side in reader.grid)
    cosines = np.einsum("abd,rcd->abrc", cells[down][:, across], cells)
    table = tidy({"cosine": cosines}, from_row=down, from_column=across, row=None, column=None)
    chart = Heat(
        table,
        "column",
        "row",
        value="cosine",
        across="from_column",
        down="from_row",
        scale="signed",
    )
    return Finding(f"{caption} Each panel compares one patch with all.", {"": chart})


def receptive_field(subject: Subject) -> Finding:
    reader, dims = subject.reader, subject.dims
    if reader.grid:
        centre = np.array(reader.grid) // 2
        query = 0 if dims.class_token else int(np.ravel_multi_index(tuple(centre), reader.grid))
        whose = "the class token" if dims.class_token else "the middle patch"
    else:  # An answer's last slots may be filler.
        often = np.asarray(reader.examples.scored).mean(0)
        query = int(np.flatnonzero(often >= often.max() / 2)[-1]) - dims.causal
        whose = f"token {query}, which gives the last answer token that is usually scored"
    found = finite(reader.measure(interventions.influence, reader.examples, 32, np.int32(query)))
    norms = found["influence"]
    require(norms.any(), f"No gradient reaches the input from {whose}.")
    caption = (
        f"How much each input moves the final state of {whose}: the norm of the gradient at its "
        "embedding, as a share of all. The residual stream favours the token itself."
    )
    if reader.grid:
        cells = np.moveaxis(np.indices(norms.shape[1:]), 0, -1)
        apart = np.linalg.norm(cells - np.array(norms.shape[1:]) // 2, axis=-1).ravel()
        field = measures.receptive_field(norms.reshape(len(norms), -1), apart)
        table = tidy({"share": field.share.reshape(norms.shape[1:])}, row=None, column=None)
        chart: Chart = Heat(table, "column", "row", value="share", scale="weights")
        return Finding(caption, {"": chart}, f"99% lies within {field.reach:.3g} of the middle.")
    tokens = np.arange(len(reader.coords))
    field = measures.receptive_field(norms[:, tokens], np.abs(tokens - query))
    table = pd.DataFrame({"token": tokens, "offset": tokens - query, "share": field.share})
    summary = f"99% lies within {field.reach:g} tokens."
    if zeros := int((field.share == 0).sum()):
        summary += f" {zeros} tokens have exactly none, and are missing from the logarithmic axis."
    return Finding(caption, {"": Lines(table, "offset", "share", y_scale="log")}, summary)


def ppp(subject: Subject) -> Finding:
    """What zero padding tells a convolution of position (Lin et al. 2022, arXiv 2206.01202)."""
    reader = subject.reader
    require(
        reader.grid and subject.overrides("block"),
        "It is for a convolution between a ViT's blocks.",
    )
    require(min(reader.grid or ()) >= 4, "It needs 4 patches a side. Inspect a higher resolution.")
    found = reader.measure(interventions.padding_pattern, reader.examples, subject.few)
    pattern = finite(found)["pattern"].mean(0)
    table = tidy({"difference": pattern}, layer=None, row=None, column=None)
    return Finding(
        "The position pattern from padding. The convolution before each layer is run on the middle "
        "half of the grid, with zeros around it, and on the whole grid. Their mean absolute "
        "difference is all that it can know of absolute position. A convolution that reaches "
        "further than a quarter of the grid meets zeros both times, and is underrated. Only the "
        "paper's abstract was available.",
        {"": Heat(table, "column", "row", value="difference", across="layer")},
        f"Mean difference: {listed(subject.layer_names, pattern.mean((1, 2)), '.3f')}.",
    )
