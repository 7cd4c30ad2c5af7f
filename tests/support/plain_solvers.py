"""The 15 tasks solved in plain Python, sharing nothing with the JAX solvers.

Each solver takes a prompt as a list of ints and returns the whole answer, padding included.
A prompt that the task could not have produced fails an assertion.
"""

import itertools
import math
import operator
import re

END = 2
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
EXPRESSION_SYMBOLS = "01234+-*()"
EQUATION_SYMBOLS = "01234+-()x="


def spell(prompt, symbols="0123456789", pattern=".+"):
    """The prompt as text, which must match `pattern`."""
    assert all(0 <= token < len(symbols) for token in prompt), prompt
    text = "".join(symbols[token] for token in prompt)
    assert re.fullmatch(pattern, text), text
    return text


def closed(tokens, length):
    assert len(tokens) < length
    return [*tokens, END] + [0] * (length - len(tokens) - 1)


def even_pairs(prompt):
    return [sum(a != b for a, b in itertools.pairwise(spell(prompt, "01"))) % 2]


def parity_check(prompt):
    return [spell(prompt, "01").count("1") % 2]


def cycle_navigation(prompt):
    moves = spell(prompt, "<.>")
    return [(moves.count(">") - moves.count("<")) % 5]


def modular_arithmetic(prompt):
    text = spell(prompt, EXPRESSION_SYMBOLS, r"\d([-+*]\d)*")
    terms = re.findall(r"[-+]?[^-+]+", text)
    return [sum(math.prod(map(int, term.split("*"))) for term in terms) % 5]


def stack_manipulation(prompt):
    stack = []
    for symbol in spell(prompt, "01pab", "[01]|[01]+[pab]+"):
        if symbol != "p":
            stack.append(int(symbol in "1b"))
        elif stack:
            stack.pop()
    return closed(stack[::-1], len(prompt) + 1)


def reverse_string(prompt):
    return prompt[::-1]


def split_expression(text):
    """The left part, operator and right part of an expression of five or more symbols."""
    assert text[0] == "(" and text[-1] == ")", text
    depth = 0
    for index in range(1, len(text) - 3):
        depth += (text[index] == "(") - (text[index] == ")")
        if depth == 0 and text[index] in "01234)":
            return text[1 : index + 1], text[index + 1], text[index + 2 : -1]
    raise AssertionError(f"No operator in {text}")


def expression_value(text):
    if len(text) <= 4:
        assert re.fullmatch(r"-?\d|\(-?\d\)", text), text
        return int(text.strip("()"))
    left, symbol, right = split_expression(text)
    return OPERATIONS[symbol](expression_value(left), expression_value(right))


def modular_arithmetic_brackets(prompt):
    return [expression_value(spell(prompt, EXPRESSION_SYMBOLS)) % 5]


def solve_equation(prompt):
    if len(prompt) < 3:
        assert not any(prompt)
        return [0]
    left, right = spell(prompt, EQUATION_SYMBOLS, r"[^x=]*x[^x=]*=\d").split("=")
    values = [expression_value(left.replace("x", digit)) % 5 for digit in "01234"]
    assert values.count(int(right)) == 1
    return [values.index(int(right))]


def duplicate_string(prompt):
    return prompt + prompt


def missing_duplicate_string(prompt):
    if len(prompt) == 1:
        assert prompt == [1]
        return [1]
    text = spell(prompt, "01?_", r"[01]*\?[01]*" + "_" * (len(prompt) % 2)).rstrip("_")
    half = len(text) // 2
    guesses = [text.replace("?", bit) for bit in "01"]
    fits = [guess[:half] == guess[half:] for guess in guesses]
    assert sum(fits) == 1, text
    return [fits.index(True)]


def odds_first(prompt):
    return prompt[1::2] + prompt[::2]


def little_endian(number):
    return [int(bit) for bit in reversed(f"{number:b}")]


def binary_operands(prompt):
    """The prompt's two numbers, or its only one below length 3."""
    pattern = "[01]*0[01]*" if len(prompt) < 3 else "0*1[01]*,0*1[01]*"
    return [int(bits[::-1], 2) for bits in spell(prompt, "01,", pattern).split(",")]


def binary_addition(prompt):
    return closed(little_endian(sum(binary_operands(prompt))), len(prompt) + 1)


def binary_multiplication(prompt):
    product = math.prod(binary_operands(prompt))
    bits = [0] * (len(prompt) - 1) if len(prompt) < 3 else little_endian(product)
    return closed(bits, len(prompt))


def compute_sqrt(prompt):
    root = math.isqrt(int(spell(prompt, "01", "0*1[01]*"), 2))
    return [int(bit) for bit in f"{root:b}".zfill(math.ceil(len(prompt) / 2))]


def bucket_sort(prompt):
    return sorted(prompt)


SOLVERS = {
    solver.__name__: solver
    for solver in (
        even_pairs,
        parity_check,
        cycle_navigation,
        modular_arithmetic,
        stack_manipulation,
        reverse_string,
        modular_arithmetic_brackets,
        solve_equation,
        duplicate_string,
        missing_duplicate_string,
        odds_first,
        binary_addition,
        binary_multiplication,
        compute_sqrt,
        bucket_sort,
    )
}
