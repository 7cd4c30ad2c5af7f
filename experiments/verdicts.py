"""Judges the claims of claims.py on the recorded curves, and prints each experiment's verdict."""

import functools
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
from claims import CLAIMS, UNLIKE_THE_PAPER, Claim, Filter

from pe_research.analysis import scores
from pe_research.analysis.intervals import mean_interval

HERE = Path(__file__).parent
HOLDS, FAILS = "holds", "does not hold"
INCONCLUSIVE, UNTESTED = "inconclusive at this size", "not tested at this size"
FEWEST_SEEDS, FEWEST_RATES = 5, 3
_PLACE = ["task", "axis", "x", "x2"]
_SIZES = ["width", "layers"]


@functools.cache
def read(name: str) -> pd.DataFrame:
    """The test scores. With a runs.csv, they are at the rates that validation data chooses."""
    curves = pd.read_csv(HERE / name, dtype={"extension": str, "axis2": str})
    if (runs := (HERE / name).with_name("runs.csv")).exists():
        return at_chosen_rates(pd.read_csv(runs), curves)
    return _tests(curves).assign(rates=1, in_distribution_mean=np.nan)


def at_chosen_rates(runs: pd.DataFrame, curves: pd.DataFrame) -> pd.DataFrame:
    """Adds each method's sizes, its score at the training lengths, and its number of `rates`."""
    method, rows = ["task", "encoding", "extension", *_SIZES], scores(runs, curves)
    for size in _SIZES:
        of_run = runs.set_index("run_id")[f"model.{size}"]
        rows[size] = rows.get(f"model.{size}", of_run.iloc[0])  # It is a column only if it varies.
        curves = curves.assign(**{size: curves["run_id"].map(of_run)})
    validated = rows.assign(rate=rows["learning_rate"].where(rows["validation_score"].notna()))
    rows["rates"] = validated.groupby(method)["rate"].transform("nunique").clip(lower=1)
    kept = rows.loc[rows["shown"], [*method, "learning_rate", "rates", "in_distribution_mean"]]
    return _tests(curves).merge(kept.drop_duplicates([*method, "learning_rate"]))


def _tests(curves: pd.DataFrame) -> pd.DataFrame:
    curves = curves.fillna({"extension": "", "axis2": "", "x2": 0})
    return curves[curves["split"] == "test"]


def select(curves: pd.DataFrame, where: Filter) -> pd.DataFrame:
    for column, wanted in where.items():
        curves = curves[curves[column].isin(wanted if isinstance(wanted, tuple) else [wanted])]
    return curves


def gain(curves: pd.DataFrame, claim: Claim) -> tuple[float, float, float]:
    """The mean over seeds of how much better one side is, and its 95% interval."""

    def by_seed(side: Filter) -> pd.DataFrame:
        rows = select(curves, claim.where | side)
        return rows.pivot(index=_PLACE, columns="seed", values="value")

    worse = claim.worse
    gaps = by_seed(claim.better) - (worse if isinstance(worse, float) else by_seed(worse))
    if gaps.empty or gaps.isna().any(axis=None):
        raise ValueError(f"Scores are missing for: {claim.text}")
    sign = -1 if claim.where["metric"] == "bits_per_byte" else 1
    mean, low, high = mean_interval(sign * np.asarray(gaps.mean()))
    return mean, low, high


def shortcomings(curves: pd.DataFrame, claim: Claim) -> list[str]:
    """What keeps these curves from being a fair test of the claim."""
    named = [side for side in (claim.better, claim.worse) if not isinstance(side, float)]
    sides = [select(curves, claim.where | side) for side in named]
    seeds = min(side.groupby("task")["seed"].nunique().min() for side in sides)
    is_share = claim.where["metric"] in ("accuracy", "exact_match")
    found = {
        f"only {seeds} seeds": seeds < FEWEST_SEEDS,
        "no choice of learning rate": min(side["rates"].min() for side in sides) < FEWEST_RATES,
        # Against a fixed score, the method is its own baseline.
        "a baseline that has not mastered the training length": is_share
        and (sides[-1]["in_distribution_mean"] < claim.mastered).any(),
    }
    return [words for words, applies in found.items() if applies]


def verdict(curves: pd.DataFrame, claim: Claim, is_like_the_paper: bool = True) -> str:
    _, low, high = gain(curves, claim)
    if not is_like_the_paper or shortcomings(curves, claim):
        return UNTESTED
    # A small model that misses a fixed score says nothing of the paper's larger one.
    is_refuted = high < 0 and not isinstance(claim.worse, float)
    return HOLDS if low > 0 else FAILS if is_refuted else INCONCLUSIVE


def overall(name: str) -> str:
    found = {verdict(read(name), claim, name not in UNLIKE_THE_PAPER) for claim in CLAIMS[name]}
    return next(word for word in (UNTESTED, FAILS, INCONCLUSIVE, HOLDS) if word in found)


def summary(name: str) -> str:
    """The verdict with its reasons, and the table of claims."""
    curves, sentences = read(name), [f"**Verdict: {overall(name)}.**"]
    sentences += [UNLIKE_THE_PAPER[name]] if name in UNLIKE_THE_PAPER else []
    if lacks := list(dict.fromkeys(s for c in CLAIMS[name] for s in shortcomings(curves, c))):
        listed = " and ".join(filter(None, [", ".join(lacks[:-1]), lacks[-1]]))
        sentences.append(f"The trial has {listed}.")
    lines = [textwrap.fill(" ".join(sentences), 100), ""]
    lines += ["| Claim | Better by (95% interval) | Verdict |", "|---|---|---|"]
    for claim in CLAIMS[name]:
        mean, low, high = gain(curves, claim)
        word = verdict(curves, claim, name not in UNLIKE_THE_PAPER)
        lines.append(f"| {claim.text} | {mean:z.3f} ({low:z.3f} to {high:z.3f}) | {word} |")
    return "\n".join(lines)


if __name__ == "__main__":
    for name in CLAIMS:
        print(f"{name}\n\n{summary(name)}\n")
