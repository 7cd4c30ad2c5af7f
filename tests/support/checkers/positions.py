import jax
import jax.numpy as jnp
import numpy as np

from checkers import checker, context, embedded, method
from pe_research.core import Context, Dims, make_key
from pe_research.core.attention import attention_weights
from pe_research.encodings import known_encodings
from pe_research.encodings.positions.pose import kept_tokens, text_end_range
from pe_research.tasks.decoder.decimal import DecimalAddition


def replaying(name, draws, **options):
    """The scheme with its draws fixed, and a record of the ranges that it asks them from."""
    ranges = {}

    class Replay(known_encodings()[name]):
        def integer(self, key, purpose, low, high):
            ranges[purpose.split()[1]] = [low, high]
            return self.fraction(key, purpose)

        def fraction(self, key, purpose):
            return jnp.asarray(draws[purpose.split()[1]])

    return Replay(**options), ranges


def ids_of(scheme, size, train=True, **records):
    dims = Dims(width=1, heads=1, causal=True, train_tokens=size)
    ctx = Context.at(np.arange(size), dims, key=make_key(0), train=train).with_keys(**records)
    return scheme.locate({}, ctx, None).keys.pos[:, 0]


def padded_sum(s, a, b):
    """The text, significance and trained slots of a sum, as the task writes it."""
    task = DecimalAddition(reverse_input=s["reverse_input"], reverse_output=s["reverse_output"])
    n = len(str(max(a, b)))
    digits = [np.array([int(d) for d in str(number).zfill(n)[::-1]]) for number in (a, b)]
    start = task.prompt_length(n) + 1
    index = np.arange(start + task.answer_length(n))

    @jax.jit
    def write():
        problem = task.write(*digits, jnp.asarray(n)).problem()
        tags = task.tags(problem.prompt, jnp.asarray(n), jnp.asarray(index), jnp.asarray(start))
        return problem, tags["significance"]

    problem, significance = jax.device_get(write())
    prompt, answer = problem.prompt[: start - 1], problem.answer[: len(index) - start]
    text = "=".join("".join(task.symbols[t] for t in part) for part in (prompt, answer))
    return text, significance, np.pad(problem.trained[: len(answer)], (start, 0))


def unpadded_sum(s, a, b):
    """The same for the format without zeros in front, which no task has."""

    def written(number, reverse):
        pairs = list(zip(str(number), range(len(str(number)), 0, -1), strict=True))
        return pairs[::-1] if reverse else pairs

    first, second = (written(number, s["reverse_input"]) for number in (a, b))
    total = written(a + b, s["reverse_output"])
    equals = ("=", 0 if s["reverse_output"] else len(total) + 1)
    pairs = [("$", -1), *first, ("+", 0), *second, equals, *total, ("$", -1)]
    text, significance = zip(*pairs, strict=True)
    return "".join(text), jnp.array(significance), np.arange(len(text)) > text.index("=")


@checker
def abacus(s, a):
    scheme, ranges = replaying("abacus", a, max_offset=s["max_offset"])
    tokens = jnp.array([int(c) if c.isdigit() else 10 for c in a["tokens"]])
    ids = ids_of(scheme, len(tokens), ids=tokens, tags={"radix": jnp.full_like(tokens, 10)})
    assert ranges["offset"] == [0, s["max_offset"]]
    return {"ids": ids}


@checker
def anchor(s, a):
    k = jnp.zeros((len(a["document"]), 1, 1))
    ctx = context(k, True).with_keys(tags={"document": a["document"]})
    return {"allowed": attention_weights(method("anchor"), {}, k, k, k, ctx)[0][0] > 0}


@checker
def coupled(s, a):
    write = padded_sum if s["padding"] else unpadded_sum
    text, significance, is_target = write(s, int(a["a"]), int(a["b"]))
    scheme, _ = replaying("coupled", a, max_position=s["max_position"])
    ids = ids_of(scheme, len(text), tags={"significance": significance})
    return {"tokens": text, "ids": ids, "is_target": is_target}


@checker
def cream(s, a):
    draws = {**a, "short_ends": int(a["mode"] == "short_ends"), "quantile": a["u"]}
    scheme, ranges = replaying("cream", draws, factor=s["factor"], sigma=s["sigma"])
    ids = ids_of(scheme, s["train_length"])
    return {"ids": ids, "middle_end_range": ranges["middle_end"]}


@checker
def pose(s, a):
    scheme, ranges = replaying("pose", a, max_position=s["target_length"])
    document_length = int(a["document_length"])
    size = min(s["train_length"], document_length)
    ids = ids_of(scheme, size)
    return {
        "ids": ids,
        "token_index": kept_tokens(size, a["first_length"], a["text_end"]),
        "first_length_range": ranges["first_length"],
        "text_end_range": text_end_range(s["train_length"], document_length),
        "skip_range": ranges["skip"],
    }


@checker
def shifted(s, a):
    highest, size = s["max_offset"], int(a["length"])
    scheme, _ = replaying("shifted", a, max_offset=max(highest, 1), test_offset=highest)
    ids = ids_of(scheme, size, s["training"])
    reader = method("sinusoidal", layout="interleaved")
    return {"encoding": embedded(reader, {}, ids, jnp.zeros((size, s["width"])))}


@checker
def sigma_gpt(s, a):
    positions = jnp.concatenate([jnp.array([-1]), a["order"]])
    zeros = jnp.zeros((len(positions), s["width"]))
    return {"encoding": embedded(method("sigma_gpt", base=s["base"]), {}, positions, zeros)[:-1]}
