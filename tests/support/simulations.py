"""Seeds drawn from known distributions. Run it for the tables of docs/reference/scores.md."""

import numpy as np
from scipy import special, stats

from pe_research.analysis import luck
from pe_research.analysis.intervals import mean_interval, share_interval
from pe_research.analysis.metrics import SHARE


def two_modes(solving):
    def draw(rng, size):
        return np.where(rng.random(size) < solving, 0.97, 0.5) + rng.normal(0, 0.01, size)

    return draw, 0.5 + 0.47 * solving


# How to draw a seed's score, and its true mean.
SHAPES = {
    "normal": (lambda rng, size: rng.normal(0.7, 0.05, size), 0.7),
    "skewed": (lambda rng, size: rng.beta(9, 1, size), 0.9),
    "half solve": two_modes(0.5),
    "nine in ten solve": two_modes(0.9),
}


def covers(low, high, truth):
    return float(np.mean((low <= truth) & (truth <= high)))


def coverage(shape, seeds, trials=200_000):
    draw, truth = SHAPES[shape]
    _, low, high = mean_interval(draw(np.random.default_rng(0), (seeds, trials)), SHARE)
    return covers(low, high, truth)


def paired_coverage(shape, seeds, trials=200_000):
    """Against a normal rival. The two sides share part of each seed's luck."""
    rng, (draw, truth) = np.random.default_rng(0), SHAPES[shape]
    own = draw(rng, (seeds, trials))
    rival = 0.6 + 0.3 * (own - truth) + rng.normal(0, 0.03, own.shape)
    _, low, high = mean_interval(own - rival, (-1, 1))
    return covers(low, high, truth - 0.6)


def bootstrap_coverage(shape, seeds, trials=4000):
    """The percentile bootstrap, which is the usual alternative."""
    rng, (draw, truth) = np.random.default_rng(0), SHAPES[shape]
    weights = rng.multinomial(seeds, [1 / seeds] * seeds, 1000) / seeds
    return covers(*np.quantile(weights @ draw(rng, (seeds, trials)), [0.025, 0.975], axis=0), truth)


def least_solved_coverage(seeds):
    """Exact, at the worst true share."""
    _, low, high = np.array([share_interval(hits, seeds) for hits in range(seeds + 1)]).T
    truth = np.linspace(0, 1, 201)[:, None]
    chances = stats.binom.pmf(np.arange(seeds + 1), seeds, truth)
    return (chances * ((low <= truth) & (truth <= high))).sum(axis=1).min()


def curves(rng, shape, seeds, lengths):
    """A seed's luck lasts along its curve, and each length adds a little noise."""
    along = np.linspace(0, 1, lengths)
    noise = rng.normal(0, 0.005, (seeds, lengths))
    if shape == "normal":
        return 0.9 - 0.3 * along + rng.normal(0, 0.02, (seeds, 1)) + noise
    if shape == "seeds break at different lengths":
        return 0.52 + 0.46 * special.expit((rng.normal(0.5, 0.1, (seeds, 1)) - along) * 15) + noise
    return 0.98 - 0.48 * along * (rng.random((seeds, 1)) < 0.5) + noise


def verdicts(
    shape, seeds, drop=0.0, trials=400, same_seeds=False, tasks=5, encodings=4, lengths=30
):
    """The shares of reruns that differ, and that are unclear. One curve has fallen by `drop`.

    In "some solve", one encoding of each task has two modes, and the others are normal. Even
    with `same_seeds` the draws are independent, as if rounding had changed every run's luck.
    """
    rng, words = np.random.default_rng(0), []
    for _ in range(trials):
        every = []
        for task, encoding in np.ndindex(tasks, encodings):
            own = "normal" if shape == "some solve" and encoding != 1 else shape
            old, new = (curves(rng, own, count, lengths) for count in seeds)
            sides = (np.c_[side, side.mean(axis=1)] for side in (old, new - drop * (not every)))
            is_mean = [False] * lengths + [True]
            every.append(
                luck.Samples(
                    *sides,
                    np.full(lengths + 1, 0.02),
                    is_mean,
                    range(lengths + 1),
                    str(task),
                    same_seeds,
                )
            )
        found = {verdict.word for verdict in luck.verdicts(every)[: 1 if drop else None]}
        words.append((luck.DIFFERS in found, luck.UNCLEAR in found and luck.DIFFERS not in found))
    return tuple(np.mean(words, axis=0))


def main():
    for shape in SHAPES:
        methods = coverage, paired_coverage, bootstrap_coverage
        cells = [" / ".join(f"{method(shape, n):.0%}" for n in (3, 5, 10)) for method in methods]
        print(f"| {shape} | {' | '.join(cells)} |")
    print("solved:", [f"{least_solved_coverage(n):.1%}" for n in (3, 5, 10)])
    for shape in ("normal", "seeds break at different lengths", "some solve"):
        for *seeds, same in [(3, 1, False), (3, 3, False), (3, 3, True), (5, 5, False)]:
            sizes = {0.0: 400, 0.1: 100, 0.3: 100}
            found = [verdicts(shape, seeds, drop, trials, same) for drop, trials in sizes.items()]
            cells = [f"{differs:.0%} ({unclear:.0%})" for differs, unclear in found]
            print(f"| {shape} | {seeds[0]}, {'same ' * same}{seeds[1]} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
