import dataclasses

import jax
import jax.numpy as jnp

from checkers import checker
from pe_research.core import Context, Example
from pe_research.encodings import parse_encoding
from pe_research.models import ModelSettings, build_model
from pe_research.tasks import parse_task


@checker
def chomsky_tasks(s, a):
    task, n = parse_task(s["task"]), s["length"]
    assert a["tokens"].shape[1] == task.prompt_length(n)
    prompts = jnp.pad(a["tokens"], [(0, 0), (0, max(n, 32) - task.prompt_length(n))])
    answers, scored = _solve(task, prompts, n)
    size = task.answer_length(n)
    return {"answer": answers[:, :size], "scored": scored[:, :size]}


def _solve_batch(task, prompts, n):
    answers = jax.vmap(task.solve, (0, None))(prompts, n)
    return answers, jax.vmap(task.scored)(answers)


_solve = jax.jit(_solve_batch, static_argnums=0)


@checker
def study_encoder(s, a):
    task, heads = parse_task(s["task"]), s["heads"]
    settings = ModelSettings(layers=s["layers"], width=s["width"], heads=heads, dropout=0.0)
    settings = dataclasses.replace(settings, mlp_ratio=a["layer0_mlp1_b"].size // s["width"])
    options = {"alibi": "(half_step=True)", "learned": f"(max_position={len(a.get('table', ''))})"}
    encoding = parse_encoding(s["encoding"] + options.get(s["encoding"], ""))
    model = build_model(settings, encoding, task.input_vocab, task.output_vocab)

    weights = {"embedding": a["embed"], "head": {"kernel": a["head_w"], "bias": a["head_b"]}}
    weights["encoding"] = {"shared": {"learned.table": a["table"]} if "table" in a else {}}
    for n in range(s["layers"]):
        w = {name.removeprefix(f"layer{n}_"): array for name, array in a.items()}
        weights[f"block{n}"] = {
            **{name: {"kernel": w[f"w{name[0]}"]} for name in ("query", "key", "value", "out")},
            "mlp_in": {"kernel": w["mlp1_w"], "bias": w["mlp1_b"]},
            "mlp_out": {"kernel": w["mlp2_w"], "bias": w["mlp2_b"]},
            **{m: {"scale": w[f"{m}_scale"], "bias": w[f"{m}_offset"]} for m in ("norm1", "norm2")},
        }
        own = weights["encoding"][f"layer{n}"] = {}
        if "wr" in w:  # The study measures distance the other way round, and sine is odd.
            projection = w["wr"].at[: s["width"] // 2].multiply(-1).reshape(s["width"], heads, -1)
            own |= {"transformer_xl.projection": projection}
            own |= {f"transformer_xl.{name}": w[name] for name in "uw"}

    def logits(prompt):
        slots = task.answer_length(len(prompt))
        index = jnp.arange(len(prompt) + slots)
        tokens = jnp.pad(prompt, (0, slots))
        example = Example(tokens, index[:, None], index >= len(prompt), len(prompt), len(tokens))
        ctx = Context.at(index, settings.dims).with_keys(ids=tokens)
        return model.logits(weights, example, ctx, slots)

    return {"logits": jax.jit(jax.vmap(logits))(a["tokens"])}
