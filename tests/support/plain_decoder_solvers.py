"""The decoder tasks solved in plain Python, on words, sharing nothing with the JAX code.

A solver takes the task's options, the prompt's words, and an iterator over the answer's given
words. It returns the answer, less any padding, as pairs of a word and its role. A prompt that the
task could not have produced fails an assertion.
"""

import collections
import functools
import itertools
import re

GIVEN, WORKING, SCORED, PADDING = "given", "working", "scored", "padding"


def marked(words, role=SCORED):
    return [(str(word), role) for word in words]


def chunks(words, size):
    assert len(words) % size == 0
    return [words[i : i + size] for i in range(0, len(words), size)]


def with_steps(task, steps, result):
    """Each step is (input, computation, output, variables, remaining)."""
    names, words = ("input", "computation", "output", "variables", "remaining"), []
    for step in steps if task.scratchpad else ():
        for name, part in zip(names, step, strict=True):
            words += part if name in task.scratchpad else []
        words.append(";")
    return marked(words, WORKING) + marked(result)


def after(items, index):
    return [word for item in items[index + 1 :] for word in item]


def in_frame(solver):
    """For a task with the option `framed`."""

    @functools.wraps(solver)
    def solve(task, prompt, given):
        if not task.framed:
            return solver(task, prompt, given)
        assert prompt[0] == "^"
        answer = solver(task, prompt[1:], given)
        return answer if answer[-1] == (".", SCORED) else [*answer, (".", SCORED)]

    return solve


@in_frame
def copy(task, prompt, given):
    if task.form != "random":
        assert len(set(prompt)) == (len(prompt) if task.form == "distinct" else 1)
    if task.form == "replaced":
        alphabet = task.symbols[: task.alphabet] * 2
        prompt = [alphabet[alphabet.index(word) + 1] for word in prompt]
    return marked([*prompt * (2 if task.doubled else 1), "."])


def reverse(task, prompt, given):
    return marked([*prompt[::-1], *(prompt if task.form == "restored" else []), "."])


def addition(task, prompt, given):
    a, b = "".join(prompt).split("+")
    assert len(a) == len(b) == len(str(max(int(a), int(b))))
    columns, steps, carry = list(zip(a[::-1], b[::-1], strict=True)), [], 0
    for i, (x, y) in enumerate(columns):
        new, digit = divmod(int(x) + int(y) + carry, 10)
        steps.append(([x, y], [x, "+", y, "+", carry], [digit], [new], after(columns, i)))
        carry = new
    return with_steps(task, steps, str(int(a) + int(b)).zfill(len(a) + 1))


def polynomial(task, prompt, given):
    term = r"(-[1-3]|[0-3]) x [0-3]"
    assert re.fullmatch(rf"(-[12]|[0-2]) : {term}( \+ {term})*", " ".join(prompt))
    x, total, steps = int(prompt[0]), 0, []
    terms = [(int(c), int(d)) for _, c, _, d in chunks(prompt[1:], 4)]
    for i, (c, d) in enumerate(terms):
        total += c * x**d
        steps.append(([c, d], [c, "*", x**d % 10], [c * x**d % 10], [total % 10], after(terms, i)))
    return with_steps(task, steps, [total % 10])


@in_frame
def sort(task, prompt, given):
    assert task.form != "distinct" or len(set(prompt)) == len(prompt)
    left = chunks(prompt, 5 if task.form == "digits" else 1)
    steps, result = [], []
    while left:
        smallest = min(left, key=lambda item: int("".join(item).removesuffix(",")))
        left.remove(smallest)
        steps.append(([], [], smallest, [], after(left, -1)))
        result += smallest
    return with_steps(task, steps, [*result, "."])


def running_total(prompt, modulus):
    total = 0
    for i, word in enumerate(prompt):
        new = (total + int(word)) % modulus
        yield [word], [total, "+", word], [new], [new], prompt[i + 1 :]
        total = new


def summation(task, prompt, given):
    assert set(prompt) <= set("123456789")
    return with_steps(task, running_total(prompt, 10), [sum(map(int, prompt)) % 10])


@in_frame
def parity(task, prompt, given):
    assert set(prompt) <= set("01")
    return with_steps(task, running_total(prompt, 2), ["no" if prompt.count("1") % 2 else "yes"])


@in_frame
def majority(task, prompt, given):
    (word, most), *others = collections.Counter(prompt).most_common()
    assert all(count < most for _, count in others)
    return marked([word])


def lego(task, prompt, given):
    assert set(prompt[1::5]) == {"="} and set(prompt[4::5]) == {";"}
    clauses = [(name, sign, source) for name, _, sign, source, _ in chunks(prompt[:-1], 5)]
    values, steps = {"+1": 1}, []
    for i, (name, sign, source) in enumerate(clauses):
        assert name not in values and source == (clauses[i - 1][0] if i else "+1")
        values[name] = {"+": 1, "-": -1}[sign] * values[source]
        old, new = f"{values[source]:+}", f"{values[name]:+}"
        steps.append((clauses[i], [sign, old], [new], [name, new], after(clauses, i)))
    assert prompt[-1] in [name for name, _, _ in clauses[len(clauses) // 2 :]]
    return with_steps(task, steps, [f"{values[prompt[-1]]:+}"])


def decimal_operands(task, prompt):
    operands = re.fullmatch(r"\$(\d+)[+*](\d+)", "".join(prompt)).groups()
    return [text[::-1] if task.reverse_input else text for text in operands]


def decimal_result(task, value, width):
    return marked(f"{value:0{width}}"[:: -1 if task.reverse_output else 1] + "$")


def decimal_addition(task, prompt, given):
    a, b = decimal_operands(task, prompt)
    assert len(a) == len(b) and "+" in prompt
    return decimal_result(task, int(a) + int(b), len(a) + 1)


def decimal_multiplication(task, prompt, given):
    a, b = decimal_operands(task, prompt)
    assert len(b) == 2 and int(b) >= 10 and "*" in prompt
    return decimal_result(task, int(a) * int(b), len(a) + 2)


def packed_reverse(task, prompt, given):
    assert prompt == ["^"]
    answer = []
    for _ in range(task.documents):
        words = list(itertools.takewhile(lambda word: word != ">", given))
        answer += marked([*words, ">"], GIVEN) + marked(words[::-1])
    return answer


def requested_length(task, prompt, given):
    count = int("".join(prompt))
    assert count >= 1 and len(prompt) == task.digits
    return marked("x" * count + ".")


def segment_reverse(task, prompt, given):
    *segments, rest = [part.split() for part in " ".join(prompt).split("|")]
    assert not rest and all(segments[:-1]) and max(map(len, segments)) <= task.longest_segment
    return [pair for words in segments for pair in [*marked(words[::-1]), ("|", WORKING)]]


def flip_flop(task, prompt, given):
    instruction, memory = prompt
    assert instruction == "w"
    answer = []
    for instruction in given:
        answer.append((instruction, GIVEN))
        if instruction == "r":
            answer.append((memory, SCORED))
        else:
            bit = next(given)
            assert instruction in "wi" and bit in "01"
            memory = bit if instruction == "w" else memory
            answer.append((bit, GIVEN))
    assert instruction == "r"
    return answer


def selective_copy(task, prompt, given):
    words = [word for word in prompt if word != "_"]
    assert prompt.count("_") == int(round(len(words) * task.blanks, 6))
    return marked(words)


def counting(task, prompt, given):
    *program, (command, asked) = chunks(prompt, 2)
    values = {}
    for name, operation in program:
        assert (name == "_") == (operation == "pass")
        if operation != "pass":
            values[name] = 0 if operation == "=0" else values[name] + 1
            assert operation in ("=0", "++") and values[name] <= 10
    assert command == "print"
    return marked([values[asked]])


def a5(task, prompt, given):
    row = list(range(6))
    for i, j, k in (map(int, cycle) for cycle in prompt):
        row[i], row[j], row[k] = row[j], row[k], row[i]
    return marked(["yes" if row == sorted(row) else "no"])


def n_back(task, prompt, given):
    history, answer = collections.defaultdict(list), []
    for name, value in chunks(prompt, 2):
        history[name].append(value)
    assert {len(values) for values in history.values()} == {task.back}
    for name, value in chunks(list(given), 2):
        answer += [(name, GIVEN), (history[name][-task.back], SCORED), (value, GIVEN)]
        history[name].append(value)
    return answer


def passkey(task, prompt, given):
    before, secret, rest = re.fullmatch(r"([a-e]*)key(\d+)([a-e]*)\?", "".join(prompt)).groups()
    assert ("abcde" * len(prompt)).startswith(before + rest) and len(secret) == task.digits
    return marked(secret)


def key_value(task, prompt, given):
    pairs = chunks(prompt[:-1], 3)
    table, word = {name: value for name, value, end in pairs if end == ";"}, prompt[-1]
    assert len(table) == len(pairs)
    chain = [word := table[word] for _ in range(task.hops)]
    assert len(set(chain)) == task.hops and (task.hops == 1 or prompt[-1] not in chain)
    return marked([word])


def first_bit(task, prompt, given):
    assert set(prompt) <= set("01")
    return marked(prompt[:1])


def mqar(task, prompt, given):
    table, answer = dict(chunks(prompt, 2)), []
    assert len(set(table.values())) == task.pairs
    assert all(0 < int(name) < task.vocab // 2 <= int(value) for name, value in table.items())
    for word in given:
        if word == "0":
            assert next(given) == "0"
            answer += marked("00", GIVEN)
        else:
            answer += [(word, GIVEN), (table.pop(word), SCORED)]
    assert not table
    return answer


def frame_lookup(task, prompt, given):
    words = [place for place, word in enumerate(prompt) if word.isalpha()]
    assert len(words) == 2 and words[0] == 0 and prompt.count("*") == 1
    start = max(place for place in words if place < prompt.index("*"))
    cells = list(itertools.takewhile(lambda word: not word.isalpha(), prompt[start + 1 :]))
    frames = [chunks(frame, task.side) for frame in chunks(cells, task.side**2)]
    frame, cell = divmod(cells.index("*"), task.side**2)
    row, column = divmod(cell, task.side)
    assert row and column
    answers = [
        (frames[frame][row][column - 1], SCORED),
        (frames[frame][row - 1][column], SCORED),
        (frames[frame - 1][row][column], SCORED) if frame else ("-", GIVEN),
        (prompt[start], SCORED),
    ]
    questions = marked(["left", "above", "before", "caption"], GIVEN)
    return [pair for both in zip(questions, answers, strict=True) for pair in both]


SOLVERS = {
    solver.__name__: solver
    for solver in (
        *(copy, reverse, addition, polynomial, sort, summation, parity, majority, lego),
        *(decimal_addition, decimal_multiplication),
        *(packed_reverse, requested_length, segment_reverse),
        *(flip_flop, selective_copy, counting, a5, n_back, passkey, key_value, frame_lookup),
        *(first_bit, mqar),
    )
}
