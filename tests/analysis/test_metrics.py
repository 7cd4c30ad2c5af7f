"""A new metric needs one row of the table at most."""

import pytest
from run_frames import draw, frames, heat, lines, on_grid, printed, run, score

from pe_research.analysis import differences, metrics, ranks


def measured(name, value, **changes):
    """A run whose own metric is `name`."""
    made = run({10: value, 20: 2 * value}, metric=name, chance=-50.0, **changes)
    row, points = on_grid(made, {(0.5, 20): value})
    return row, [point | {"metric": name} for point in points if point["metric"] == "accuracy"]


def rivals(name):
    planted = {"a": (-3.0, -4.0), "b": (7.0, 8.0)}
    return [measured(name, v[s], encoding=e, seed=s) for e, v in planted.items() for s in (0, 1)]


def test_an_unknown_metric_is_unbounded_and_higher_is_better():
    made = rivals("log_odds")
    table = score(*made)
    assert list(table["extrapolation_mean"]) == [15, -7] and table["solved"].isna().all()
    assert table["extrapolation_low"][1] == pytest.approx(-7 - 12.706, abs=1e-3)
    assert "log odds, higher is better" in printed(table) and "-19.71 to 5.71" in printed(table)
    assert list(differences(*frames(*made)).query("axis == 'length'")["mean"]) == [-11, -22]
    _, figures = draw(*made)
    (axes,), (b, a, _) = figures["sort"].axes, figures["sort-density"].axes
    assert lines(axes) == [[7.5, 15], [-3.5, -7]]
    assert axes.get_ylim()[0] < -50 and axes.get_ylim()[1] > 16
    assert (heat(b), heat(a), a.collections[0].get_clim()) == ([[7.5]], [[-3.5]], (-4, 8))


def test_one_row_gives_a_metric_its_label_and_direction(monkeypatch):
    row = metrics.Metric("drift", "drift in metres", is_loss=True, baseline="straight line")
    monkeypatch.setitem(metrics.METRICS, "drift", row)
    made = rivals("drift")
    table = score(*made)
    assert list(table["encoding"]) == ["a", "b"] and list(table["best_of_n"]) == [-8, 14]
    assert list(ranks(*frames(*made))["name"][:2]) == ["a", "b"]
    assert "drift in metres, lower is better, straight line -50.00" in printed(table)
    assert draw(*made)[1]["sort"].axes[0].get_ylabel() == "Test drift in metres (lower is better)"
