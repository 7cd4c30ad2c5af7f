"""A trained model in the user's hands: `load`, and the diagnostics of `inspect`.

`loading` gives a `trained.TrainedModel`. `activations`, `interventions` and `relevance` are JAX
functions of one example, which `reader` runs over validation batches. `diagnostics` turns their
results into `charts`, and `command` writes those and their page into the workdir.
"""
