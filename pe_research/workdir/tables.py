"""The workdir's records as tables. Reading them needs none of the methods' code."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from pe_research.analysis.exports import spreadsheet_safe
from pe_research.core.resolution import shape_of
from pe_research.runs.config import RUN_KEYS
from pe_research.runs.run import START_KEYS
from pe_research.workdir.records import Training
from pe_research.workdir.store import Unit, visit

# Settings whose columns go by a short name. The others keep their dotted keys.
_SHORT = {
    "task": "task",
    "model.kind": "model",
    "encoding": "encoding",
    "seed": "seed",
    "train.learning_rate": "learning_rate",
}
_OTHER_SETTINGS = [key for key in RUN_KEYS if key not in (*_SHORT, *START_KEYS)]
_OTHER_SETTINGS += ["train.parent"]  # Named as a setting is, so that unlike parents are not pooled.
_RUN_COLUMNS = [
    "run_id", "status", *_SHORT.values(), "step", "diverged_at", "error", "scored", "metric",
    "chance", *_OTHER_SETTINGS, "task.data", "parent_id", "unit", "population", "devices",
    "versions", "revision", "code", "left_out", "kept_step", "kept_score", "stopped_at",
]  # fmt: skip
_COUNTS = ("non_finite", "seen_in_training")  # Beside a score, where they are known.
_CURVE_COLUMNS = [
    "run_id", "task", "model", "encoding", "extension", "seed", "learning_rate", "step", "axis",
    "x", "metric", "value", "examples", "split", "protocol", "axis2", "x2", *_COUNTS,
]  # fmt: skip


def runs_table(units: list[Unit], thorough: bool = False) -> pd.DataFrame:
    rows = [row for _, rows in visit(lambda u: _run_rows(u, thorough), units) for row in rows]
    table = pd.DataFrame(rows, columns=_RUN_COLUMNS)
    return table.astype(
        dict.fromkeys(["diverged_at", "population", "left_out", "kept_step", "stopped_at"], "Int64")
    )


def _run_rows(unit: Unit, thorough: bool) -> Iterable[dict[str, Any]]:
    scored_with = unit.scored_with(thorough)
    training, status = unit.training.read(), unit.status_given(scored_with)
    history = training.get("history", []) if training else []
    failure = unit.failed.read() if status == "failed" else None
    shared = {
        "step": training["step"] if training else 0,
        "error": failure["error"] if failure else "",
        "scored": bool(scored_with),  # Even if more has been asked for since.
        "metric": unit.plan.get("metric", "accuracy"),
        "chance": unit.plan["chance"],
        # Named as a setting is, so that runs on different data are never pooled.
        "task.data": unit.plan.get("data") or None,
        "left_out": unit.plan.get("left_out"),
        "unit": unit.id,
        "population": history[-1]["population"] if history else None,
        "devices": _in_turn(setup["devices"] for setup in history),
        "versions": _in_turn(_pairs(setup["versions"]) for setup in history),
        "revision": _in_turn(setup["revision"] for setup in history),
        "code": _pairs(unit.plan["code"]),
    }
    rows = []
    ends = training["diverged_at"] if training else [0] * len(unit.runs)
    kept = training.get("kept") if training else None
    for member, (run_id, run) in enumerate(unit.runs.items()):
        row = shared | {_SHORT.get(key, key): value for key, value in run.settings.items()}
        row |= {"run_id": run_id, "status": status}
        for key in ("train.only", "train.validate_at"):
            row[key] = ",".join(map(str, run.settings[key])) or None
        if run.parent:
            row |= {"train.parent": run.parent.kin, "parent_id": run.parent.id}
        if diverged_at := ends[member]:
            row |= {"status": "diverged", "diverged_at": diverged_at, "step": diverged_at - 1}
        elif kept and kept["step"][member]:
            row |= {"kept_step": kept["step"][member], "kept_score": kept["score"][member]}
            if stopped_at := kept["stopped_at"][member]:
                row |= {"stopped_at": stopped_at, "step": stopped_at}
        rows += [] if run_id in unit.repeats else [row]
    return rows


def curves_table(units: list[Unit], runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each run, step, split, length and metric, with every setting that is swept."""
    swept = {key for unit in units for key in unit.plan["swept"]}
    extra = [k for k in [*_OTHER_SETTINGS, "task.data"] if k in swept or _varies(runs[k])]
    labels = runs[["run_id", *_SHORT.values(), *extra]]
    # A full study has millions of rows, whose text would fill the memory.
    labels = labels.astype(dict.fromkeys(labels.select_dtypes(exclude="number"), "category"))
    row_of = {run_id: row for row, run_id in enumerate(runs.run_id)}

    points: list[dict[str, object]] = []
    values, owners, point_numbers = [], [], []
    reweighted, in_format_1 = set(), []
    for unit, (records, training) in visit(lambda u: (u.scores(), u.training.read()), units):
        task = unit.plan["canonical"]["task"]
        if training is None:  # Then there is no telling which members had diverged.
            continue
        diverged = np.array(training["diverged_at"])
        rows = np.array([-1 if run_id in unit.repeats else row_of[run_id] for run_id in unit.runs])
        for record in records:
            is_final = record["step"] == unit.first_run.settings["train.steps"]
            ends = diverged + (0 if is_final else _stops(training))
            alive = np.flatnonzero((rows >= 0) & ((ends == 0) | (ends > record["step"])))
            shared = {name: record[name] for name in ("step", "axis", "examples", "protocol")}
            shared["extension"] = record.get("extension") or ""
            for row in record["rows"]:
                place: dict[str, Any] = {
                    "split": row["split"],
                    "x": row["x"],
                    "axis2": "",
                    "x2": None,
                }
                if record.get("shift") is not None:
                    place |= {"x": record["shift"], "axis2": "length", "x2": row["x"]}
                elif "position" in row:
                    place |= {"axis": "position", "x": row["position"]}
                    place |= {"axis2": "length", "x2": row["x"]}
                elif isinstance(row["x"], str):
                    height, width = shape_of(row["x"])
                    place |= {"x": height, "axis2": "width", "x2": width}
                if "loss_per_example" in row["metrics"]:
                    reweighted.add(task)
                unknown = [np.nan] * len(rows)
                counts = [row.get("counts", {}).get(name, unknown) for name in _COUNTS]
                for metric, per_member in row["metrics"].items():
                    if metric == "loss" and "format" not in record:
                        in_format_1.append((task, len(points)))
                    point_numbers.append(np.full(len(alive), len(points)))
                    points.append(shared | place | {"metric": metric})
                    values.append(np.array([per_member, *counts], float)[:, alive])
                    owners.append(rows[alive])
    if not points:
        return pd.DataFrame(columns=[*_CURVE_COLUMNS, *extra])
    # Format 1's loss is a mean over examples. Where that differs, it must not pass for today's.
    for task, number in in_format_1:
        points[number]["metric"] = "loss_per_example" if task in reweighted else "loss"
    where = pd.DataFrame(points)
    where = where.astype(
        dict.fromkeys(["extension", "axis", "axis2", "protocol", "split", "metric"], "category")
        | {"x2": "Int64"}
    )
    rank = where.sort_values(
        ["extension", "step", "protocol", "axis2", "split", "metric", "x", "x2"]
    ).index.argsort()
    owner, point = np.concatenate(owners), np.concatenate(point_numbers)
    order = np.lexsort((rank[point], owner))
    parts = [labels.iloc[owner[order]], where.iloc[point[order]]]
    table = pd.concat([part.reset_index(drop=True) for part in parts], axis=1)
    value, *counted = (column[order] for column in np.concatenate(values, axis=1))
    table = table.assign(value=value, **dict(zip(_COUNTS, counted, strict=True)))
    return table.astype({"non_finite": "Int64"})[[*_CURVE_COLUMNS, *extra]]


def _stops(training: Training) -> np.ndarray:
    """The step at which each member reached `train.stop_at`, or else 0."""
    kept = training.get("kept")
    return np.array(kept["stopped_at"] if kept else [0] * len(training["diverged_at"]))


def _varies(column: pd.Series) -> bool:
    return column.nunique(dropna=False) > 1


def training_table(units: list[Unit]) -> pd.DataFrame:
    """Loss and accuracy on the training batches, each the mean since the row before."""
    rows = []
    for unit, training in visit(lambda unit: unit.training.read(), units):
        if training is None:
            continue
        curve, stops = training["curve"], _stops(training)
        ends = np.where(stops, stops + 1, training["diverged_at"])  # The first step to leave out.
        members = zip(unit.runs, ends, curve["loss"], curve["accuracy"], strict=True)
        for run_id, end, *metrics in members:
            points = () if run_id in unit.repeats else zip(curve["step"], *metrics, strict=True)
            rows += [(run_id, *p) for p in points if not end or p[0] < end]
    return pd.DataFrame(rows, columns=["run_id", "step", "loss", "accuracy"])


def csv_chunks(table: pd.DataFrame, rows: int = 100_000) -> Iterable[bytes]:
    """Formats each distinct value once. `to_csv` would take minutes over a full study's rows."""
    yield (",".join(table.columns) + "\n").encode()
    for first in range(0, len(table), rows):
        columns = [_cells(column) for _, column in table.iloc[first : first + rows].items()]
        yield ("\n".join(map(",".join, zip(*columns, strict=True))) + "\n").encode()


def _cells(column: pd.Series) -> list[str]:
    codes, distinct = pd.factorize(column)
    texts = list(map(str, distinct.tolist()))
    if column.name == "x":  # Lengths stay whole numbers beside fractional depths.
        texts = [text.removesuffix(".0") for text in texts]
    elif not pd.api.types.is_numeric_dtype(column):
        texts = list(map(spreadsheet_safe, texts))
        texts = ['"' + t.replace('"', '""') + '"' if set(t) & set(',"\r\n') else t for t in texts]
    return np.array([*texts, ""], object)[codes].tolist()  # A missing value has the code -1.


def _in_turn(values: Iterable[str]) -> str:
    """A run may be resumed on another machine, or with other code."""
    return "; ".join(dict.fromkeys(values))


def _pairs(values: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())
