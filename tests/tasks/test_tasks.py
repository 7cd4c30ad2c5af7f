"""The 15 tasks against plain solvers, exact distributions and the task contract."""

import collections
import functools
import itertools
import math

import jax
import numpy as np
import plain_solvers
import pytest
from distributions import assert_distributed, uniform
from plain_solvers import EQUATION_SYMBOLS, EXPRESSION_SYMBOLS, SOLVERS, spell

from pe_research.core.random import make_key
from pe_research.tasks import known_tasks, parse_task

BATCH = 256
SHORT, LONG = 40, 512
LONG_LENGTHS = [41, 63, 64, 65, 66, 127, 128, 129, 255, 256, 257, 499, 500, 511, 512]
WITH_END = {"stack_manipulation", "binary_addition", "binary_multiplication"}

every_task = pytest.mark.parametrize("name", SOLVERS)


@functools.cache
def compiled(name, capacity):
    """A task's sampler and solver for BATCH examples, each of its own length."""
    task = parse_task(name)

    def solve_and_score(prompt, n):
        answer = task.solve(prompt, n)
        return answer, task.scored(answer)

    sample = functools.partial(task.sample, capacity=capacity)
    # Long examples run for longer than they compile.
    options = {"xla_backend_optimization_level": 2} if capacity == LONG else None
    return [jax.jit(jax.vmap(f), compiler_options=options) for f in (sample, solve_and_score)]


@functools.cache
def keys(seed):
    return jax.random.split(make_key(seed), BATCH)


def cycled(lengths):
    return np.resize(np.array(lengths, np.int32), BATCH)


def draw(name, capacity, lengths, seed=0):
    return np.asarray(compiled(name, capacity)[0](keys(seed), lengths))


def solve(name, prompts, lengths):
    return map(np.asarray, compiled(name, prompts.shape[1])[1](prompts, lengths))


def real_prompts(name, prompts, lengths):
    task = parse_task(name)
    return [p[: task.prompt_length(int(n))].tolist() for p, n in zip(prompts, lengths, strict=True)]


def many_prompts(name, n, batches):
    lengths = cycled([n])
    for seed in range(batches):
        yield from real_prompts(name, draw(name, SHORT, lengths, seed), lengths)


def assert_solved(name, prompts, lengths):
    """The prompts are well formed, and their answers and scored tokens are the plain solver's."""
    task = parse_task(name)
    answers, scored = solve(name, prompts, lengths)
    assert answers.shape == scored.shape == (BATCH, task.answer_length(prompts.shape[1]))
    assert (prompts.dtype, answers.dtype, scored.dtype) == (np.int32, np.int32, bool)
    for row, prompt in enumerate(real_prompts(name, prompts, lengths)):
        expected = SOLVERS[name](prompt)
        size = task.answer_length(int(lengths[row]))
        assert answers[row, :size].tolist() == expected, prompt
        counted = expected.index(plain_solvers.END) + 1 if name in WITH_END else size
        assert scored[row, :size].tolist() == [True] * counted + [False] * (size - counted)
        assert min(prompt) >= 0 and max(prompt) < task.input_vocab
        assert min(expected) >= 0 and max(expected) < task.output_vocab


def mixture(distributions):
    """The distribution of choosing one of `distributions` uniformly and drawing from it."""
    distributions, mixed = list(distributions), collections.Counter()
    for distribution in distributions:
        mixed.update({key: p / len(distributions) for key, p in distribution.items()})
    return mixed


def joined(*distributions):
    """The distribution of independent texts written one after another."""
    combinations = itertools.product(*(distribution.items() for distribution in distributions))
    return {"".join(t for t, _ in parts): math.prod(p for _, p in parts) for parts in combinations}


def strings(symbols, n):
    return joined(*[uniform(symbols)] * n)


def nonzero(n):
    return uniform(text for text in strings("01", n) if "1" in text)


def expressions(n, operators):
    if n <= 4:
        return uniform(["d", "-d", "(d)", "(-d)"][n - 1].replace("d", digit) for digit in "01234")
    return mixture(
        joined(
            {"(": 1},
            expressions(left, operators),
            uniform(operators),
            expressions(n - 3 - left, operators),
            {")": 1},
        )
        for left in range(1, n - 3)
    )


def equations(n):
    if n < 3:
        return {"0" * n: 1}
    found = collections.Counter()
    for text, probability in expressions(n - 2, "+-").items():
        value = plain_solvers.expression_value(text) % 5
        digits = [index for index, symbol in enumerate(text) if symbol.isdigit()]
        for start in range(n - 2):
            place = next((index for index in digits if index >= start), digits[0])
            found[f"{text[:place]}x{text[place + 1 :]}={value}"] += probability / (n - 2)
    return found


def damaged_duplicates(n):
    if n == 1:
        return {"1": 1}
    return uniform(
        f"{(2 * half)[:place]}2{(2 * half)[place + 1 :]}{'3' * (n % 2)}"
        for half in strings("01", n // 2)
        for place in range(2 * len(half))
    )


def stack_programs(n):
    heights = range(1, max(n, 2))
    return mixture(joined(strings("01", m), strings("234", n - m)) for m in heights)


def number_pairs(n):
    if n < 3:
        return uniform(text for text in strings("01", n) if "0" in text)
    return mixture(joined(nonzero(m), {"2": 1}, nonzero(n - 1 - m)) for m in range(1, n - 1))


def flat_expressions(n):
    return joined(*[uniform("01234"), uniform("567")] * ((n - 1) // 2), uniform("01234"))


# For each task: its prompts' exact distribution, and the longest length at which to list them.
DISTRIBUTIONS = {
    "even_pairs": (functools.partial(strings, "01"), 6),
    "parity_check": (functools.partial(strings, "01"), 6),
    "cycle_navigation": (functools.partial(strings, "012"), 4),
    "modular_arithmetic": (flat_expressions, 5),
    "stack_manipulation": (stack_programs, 5),
    "reverse_string": (functools.partial(strings, "01"), 6),
    "modular_arithmetic_brackets": (functools.partial(expressions, operators="+-*"), 8),
    "solve_equation": (equations, 10),
    "duplicate_string": (functools.partial(strings, "01"), 6),
    "missing_duplicate_string": (damaged_duplicates, 9),
    "odds_first": (functools.partial(strings, "01"), 6),
    "binary_addition": (number_pairs, 7),
    "binary_multiplication": (number_pairs, 7),
    "compute_sqrt": (nonzero, 6),
    "bucket_sort": (functools.partial(strings, "01234"), 3),
}
SYMBOLS = {"modular_arithmetic_brackets": EXPRESSION_SYMBOLS, "solve_equation": EQUATION_SYMBOLS}


def test_every_task_of_the_study_has_a_plain_solver_and_its_family():
    tasks = [cls for cls in known_tasks().values() if ".chomsky." in cls.__module__]
    assert {cls.name for cls in tasks} == SOLVERS.keys()
    families = collections.Counter(cls.family for cls in tasks)
    assert families == {"regular": 4, "context-free": 4, "context-sensitive": 7}


@every_task
def test_lengths_are_ordered_and_agree_between_python_and_jax(name):
    task, nominal = parse_task(name), range(1, LONG + 1)
    for length_of in (task.prompt_length, task.answer_length):
        lengths = [length_of(n) for n in nominal]
        assert {type(length) for length in lengths} == {int}
        assert lengths[0] >= 1 and lengths == sorted(lengths)
        assert jax.jit(jax.vmap(length_of))(np.array(nominal)).tolist() == lengths
    assert all(task.prompt_length(n) <= n for n in nominal)


@every_task
def test_answers_match_the_plain_solver_at_every_training_length(name):
    lengths = cycled(range(1, SHORT + 1))
    for seed in range(8):
        assert_solved(name, draw(name, SHORT, lengths, seed), lengths)


@every_task
def test_answers_match_the_plain_solver_on_long_prompts(name):
    lengths = cycled(LONG_LENGTHS)
    assert_solved(name, draw(name, LONG, lengths), lengths)


@every_task
def test_the_tail_of_a_prompt_is_ignored(name):
    task, lengths = parse_task(name), cycled(range(1, SHORT + 1))
    prompts = draw(name, SHORT, lengths)
    is_real = np.arange(SHORT) < task.prompt_length(lengths)[:, None]
    noise = np.random.default_rng(0).integers(-2, 13, prompts.shape)
    for tail in (noise, *range(task.input_vocab + 1), 2**31 - 1):
        assert_solved(name, np.where(is_real, prompts, tail).astype(np.int32), lengths)


@every_task
@pytest.mark.parametrize(
    "capacity", [LONG, *(pytest.param(size, marks=pytest.mark.slow) for size in (1, 2, 3, 7))]
)
def test_capacity_changes_neither_prompt_nor_answer(name, capacity):
    lengths = cycled(range(1, min(capacity, SHORT) + 1))
    prompts, usual = draw(name, capacity, lengths), draw(name, SHORT, lengths)
    assert prompts.shape == (BATCH, capacity)
    assert real_prompts(name, prompts, lengths) == real_prompts(name, usual, lengths)
    assert_solved(name, prompts, lengths)


def nested(depth, side):
    opening, closing = ("(", "-2)") if side == "left" else ("(2-", ")")
    return opening * depth + "(1)" + closing * depth


def extreme_texts(name, capacity):
    """Prompts that fill the capacity with the longest carries and the deepest brackets."""
    half, depth = capacity // 2, (capacity - 3) // 4
    match name:
        case "binary_addition" | "binary_multiplication":
            return [f"{'1' * m}2{'1' * (capacity - 1 - m)}" for m in (1, half, capacity - 2)]
        case "compute_sqrt":
            square = (2**half - 1) ** 2
            numbers = [1, square - 1, square, 2 ** (capacity - 1) - 1, 2**capacity - 1]
            return [f"{x:0{capacity}b}" for x in numbers] + ["1" * (capacity - 1)]
        case "modular_arithmetic":
            return ["37" * (half - 1) + "3", "46" * (half - 1) + "4"]
        case "modular_arithmetic_brackets":
            return [nested(depth, side) for side in ("left", "right")]
        case "solve_equation":
            return [nested(depth - 1, side).replace("1", "x") + "=3" for side in ("left", "right")]
        case "stack_manipulation":
            return ["1" + "4" * (capacity - 1), "1" + "2" * (capacity - 1), "1222432"]
    return []


@pytest.mark.parametrize("capacity", [SHORT, LONG])
@pytest.mark.parametrize("name", [name for name in SOLVERS if extreme_texts(name, SHORT)])
def test_prompts_too_extreme_to_be_drawn_are_solved(name, capacity):
    texts, symbols = extreme_texts(name, capacity), SYMBOLS.get(name, "0123456789")
    rows = [[symbols.index(symbol) for symbol in text.ljust(capacity, "0")] for text in texts]
    prompts = np.resize(np.array(rows, np.int32), (BATCH, capacity))
    assert_solved(name, prompts, cycled([len(text) for text in texts]))


@every_task
def test_short_prompts_have_their_exact_distribution(name):
    distribution, longest = DISTRIBUTIONS[name]
    symbols = SYMBOLS.get(name, "0123456789")
    for n in range(1, longest + 1):
        probabilities = distribution(n)
        batches = max(16, math.ceil(10 / min(probabilities.values()) / BATCH))
        texts = [spell(prompt, symbols) for prompt in many_prompts(name, n, batches)]
        assert_distributed(texts, probabilities)


@pytest.mark.parametrize(
    ("name", "marks", "places"),
    [
        ("stack_manipulation", {2, 3, 4}, range(1, SHORT)),
        ("binary_addition", {2}, range(1, SHORT - 1)),
        ("missing_duplicate_string", {2}, range(SHORT)),
    ],
)
def test_the_marked_place_is_uniform(name, marks, places):
    prompts = many_prompts(name, SHORT, batches=32)
    found = [next(i for i, token in enumerate(prompt) if token in marks) for prompt in prompts]
    assert_distributed(found, uniform(places))


def test_nested_parts_are_split_uniformly_and_independently():
    def shape(text):
        return text.translate(str.maketrans("1234+*", "0000--"))

    def shapes(n):
        if n <= 4:
            return {["0", "-0", "(0)", "(-0)"][n - 1]: 1}
        return mixture(
            joined({"(": 1}, shapes(left), {"-": 1}, shapes(n - 3 - left), {")": 1})
            for left in range(1, n - 3)
        )

    prompts = many_prompts("modular_arithmetic_brackets", 15, batches=64)
    assert_distributed([shape(spell(prompt, EXPRESSION_SYMBOLS)) for prompt in prompts], shapes(15))


def test_operators_are_uniform_and_independent_in_nested_parts():
    found = []
    for prompt in many_prompts("modular_arithmetic_brackets", SHORT, batches=16):
        left, outer, right = plain_solvers.split_expression(spell(prompt, EXPRESSION_SYMBOLS))
        if min(len(left), len(right)) > 4:
            inner = [plain_solvers.split_expression(part)[1] for part in (left, right)]
            found.append(outer + "".join(inner))
    assert_distributed(found, strings("+-*", 3))


@every_task
@pytest.mark.parametrize("batches", [4, pytest.param(32, marks=pytest.mark.slow)])
def test_chance_is_the_accuracy_of_the_commonest_token(name, batches):
    task, shares = parse_task(name), []
    if task.answer_length(LONG) == 1:
        batches *= 4  # A single token says much less about the mean than a long answer.
    all_lengths = np.linspace(41, 500, batches * BATCH).round().astype(np.int32)
    for seed, lengths in enumerate(all_lengths.reshape(batches, BATCH)):
        answers, scored = solve(name, draw(name, LONG, lengths, seed), lengths)
        scored = scored & (np.arange(answers.shape[1]) < task.answer_length(lengths)[:, None])
        hits = (answers[..., None] == np.arange(task.output_vocab)) & scored[..., None]
        shares.extend(hits.sum(axis=1) / scored.sum(axis=1, keepdims=True))
    commonest = np.array(shares)[:, np.mean(shares, axis=0).argmax()]
    standard_error = commonest.std() / math.sqrt(len(commonest))
    # `chance` is given to three decimals.
    assert abs(commonest.mean() - task.chance) < 4.5 * standard_error + 0.0005


# How an example writes each token id, where that is not as the id itself.
EXAMPLE_WORDS = {
    **SYMBOLS,
    "modular_arithmetic": EXPRESSION_SYMBOLS,
    "stack_manipulation": ["0", "1", "pop", "push0", "push1"],
    "missing_duplicate_string": "01?",
    "binary_addition": "01+",
    "binary_multiplication": "01*",
}


@every_task
def test_the_example_is_true(name):
    prompt, answer = (side.split() for side in parse_task(name).example.split("->"))
    expected = SOLVERS[name]([EXAMPLE_WORDS.get(name, "01234").index(word) for word in prompt])
    if name in WITH_END:
        expected = [*expected[: expected.index(plain_solvers.END)], "END"]
    assert answer == [str(token) for token in expected]
