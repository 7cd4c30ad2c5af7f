"""Made-up results in the shape of the randomized-encodings study, to try the report on."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pandas as pd

_CONFIG = runpy.run_path(str(Path(__file__).parents[2] / "configs/randomized_study.py"))
TASKS, ENCODINGS = _CONFIG["TASKS"], _CONFIG["ENCODINGS"]
LENGTHS = [*range(5, 41, 5), *range(50, 501, 15)]


def study(tasks=TASKS, encodings=ENCODINGS, seeds=10, lengths=LENGTHS, logs=100):
    """Runs, curves and training. Later encodings mostly reach further, and some runs go missing."""
    random = np.random.default_rng(0)
    keys = itertools.product(tasks, encodings, [1e-4, 3e-4, 5e-4], range(seeds))
    runs = pd.DataFrame(keys, columns=["task", "encoding", "learning_rate", "seed"])
    task, encoding = (pd.factorize(runs[name])[0] for name in ("task", "encoding"))
    status = random.choice(["done", "diverged", "running"], len(runs), p=[0.96, 0.025, 0.015])
    runs = runs.assign(run_id=runs.index.map("{:012x}".format), status=status, model="encoder")
    runs = runs.assign(chance=np.where(task % 2, 0.2, 0.5), **{"train.steps": 1000})
    runs = runs.assign(**{"train.min_length": 1, "train.max_length": 40})
    runs["train.curriculum"] = "uniform"

    skill = encoding / len(encodings) + random.normal(0, 0.3, (len(tasks), 99))[task, encoding]
    reach = 45 + 25 * np.exp(3 * skill + random.normal(0, 0.4, len(runs)))
    chance = runs["chance"].to_numpy()[:, None]
    score = chance + (1 - chance) / (1 + (np.array(lengths) / reach[:, None]) ** 6)
    done, parts = status == "done", []
    for split, step in itertools.product(["validation", "test"], [500, 1000] if logs else [1000]):
        value = random.binomial(512, chance + (score - chance) * step / 1000) / 512
        rows = {"run_id": np.repeat(runs["run_id"][done], len(lengths)), "split": split}
        rows |= {"x": np.tile(lengths, done.sum()), "value": value[done].ravel(), "step": step}
        parts.append(pd.DataFrame(rows))
    curves = pd.concat(parts, ignore_index=True)
    curves = curves.assign(extension="", axis="length", protocol="blanks", metric="accuracy")
    curves = curves.astype(dict.fromkeys(curves.select_dtypes(exclude="number"), "category"))

    steps = np.linspace(10, 1000, logs).astype(int)
    loss = np.exp(-steps / random.uniform(100, 300, (len(runs), 1)))
    loss *= random.uniform(0.9, 1.1, loss.shape)
    training = pd.DataFrame(
        {"run_id": np.repeat(runs["run_id"], logs), "step": np.tile(steps, len(runs))}
    ).assign(loss=loss.ravel(), accuracy=1 - loss.ravel() / 2)
    return runs, curves, training[np.repeat(done, logs) | (training["step"] < 300)]
