"""`pe-research check` finds a planted fault for each law, and says where it is."""

import textwrap

import pytest

from pe_research.checking import laws
from pe_research.checking.grid_subject import GridSubject
from pe_research.checking.subject import Subject
from pe_research.cli import main
from pe_research.encodings import parse_encoding
from pe_research.runs.plugins import use_plugins

HEAD = """\
import dataclasses
import jax.numpy as jnp
from pe_research.core import Encoding

@dataclasses.dataclass(frozen=True)
class Broken(Encoding):
    name = "broken"
"""
BIAS = "def bias(self, params, q, k, ctx):\n    return "
TABLE = "def init(self, key, dims):\n    return {'table': jnp.ones(64)}\n"
DISTANCE = "jnp.abs(ctx.distance[..., 0])"
ON_GRIDS = "works_on = ('grids',)\n"
FAULTS = [
    (
        "no leak from the future",
        "def mask(self, params, visible, ctx):\n"
        "    return visible | (ctx.distance[..., 0] == -1) & ctx.keys.valid",
        "changing answer tokens 0 and later moves the logits of answer token 0",
    ),
    (
        "no leak from the future",
        "def embed(self, params, x, ctx):\n    return x + ctx.train * x.mean(0)",
        "The future leaks in training",
    ),
    (
        "cached decoding",
        "def embed(self, params, x, ctx):\n    return x + jnp.sin(jnp.arange(len(x))[:, None] * x)",
        "the KV cache differs from the full pass",
    ),
    (
        "query blocks",
        BIAS + "-jnp.abs(jnp.arange(len(q))[:, None] - ctx.keys.index)",
        "blocks of 5 queries",
    ),
    ("padding", BIAS + f"-9 * {DISTANCE} / len(k)", "Padding changes the loss"),
    ("padding anywhere", BIAS + f"-9 * {DISTANCE} / len(k)", "Padding on the left moves"),
    (
        "packed documents",
        "def block(self, params, x, ctx):\n    return x + jnp.pad(x, [(1, 0), (0, 0)])[:-1]",
        "leaks through a document mask",
    ),
    (
        "packed documents",  # The anchor's key alone is reached across other documents.
        BIAS + "jnp.sin(ctx.select(total := jnp.cumsum(ctx.keys.ids))[:, None] - total)",
        "leaks through a document mask",
    ),
    (
        "shift invariance",
        "shift_invariant = True\n"
        + BIAS
        + "jnp.exp(-ctx.queries.pos / 512) * jnp.exp(ctx.keys.pos.T / 512)",
        "not finite at positions from 100,000",
    ),
    (
        "shift invariance",
        "shift_invariant = True\n" + BIAS + "jnp.sin(ctx.keys.pos[:, 0])",
        "adding 7 to every position",
    ),
    (
        "indices in range",
        TABLE + BIAS + f"params['table'][{DISTANCE}.astype(int)]",
        "out of range at broken.py:11",
    ),
    (
        "finite gradients",
        TABLE + BIAS + f"-jnp.sqrt(params['table'][0] * {DISTANCE})",
        "broken.table is NaN or infinite",
    ),
    (
        "every parameter learns",
        TABLE + BIAS + f"params['table'][0] - {DISTANCE}",
        "No gradient reaches broken.table",
    ),
    (
        "bfloat16",
        BIAS + "-0.1 * jnp.abs(ctx.queries.pos.astype(q.dtype) - ctx.keys.pos.astype(q.dtype).T)",
        "Position is lost in bfloat16",
    ),
    ("bfloat16", BIAS + f"-{DISTANCE}.astype(jnp.bfloat16)", "even in a float32 model"),
    ("both axes", ON_GRIDS + BIAS + f"-{DISTANCE}", "row but not its column"),
    (
        "mean pooling",
        ON_GRIDS + "def embed(self, params, x, ctx):\n    return x.at[1:].add(jnp.ones((24, 1)))",
        "There is a class token only if",
    ),
    (
        "indices in range",  # A table for the training grid, read on a taller one.
        ON_GRIDS + TABLE + BIAS + "params['table'][:6][ctx.keys.pos.astype(int)].sum(-1)",
        "out of range at broken.py:12",
    ),
]


def plugin(folder, body):
    (folder / "broken.py").write_text(HEAD + textwrap.indent(body, "    "))
    return str(folder / "broken.py")


def subject(folder, body):
    use_plugins([plugin(folder, body)])
    if body.startswith(ON_GRIDS):
        return GridSubject(parse_encoding("broken"), "vit")
    return Subject(parse_encoding("broken"), "decoder")


def test_every_law_has_a_planted_fault():
    assert {law for law, _, _ in FAULTS} == laws.LAWS.keys()


@pytest.mark.parametrize(("law", "body", "message"), FAULTS, ids=[law for law, _, _ in FAULTS])
def test_a_planted_fault_is_found(tmp_path, law, body, message):
    assert message in laws.LAWS[law](subject(tmp_path, body))


@pytest.mark.parametrize(
    "body",
    [
        "no_gradient = ('table',)\n" + TABLE,
        # Its gradient is zero at the initial value, but not away from it.
        TABLE + BIAS + f"-(params['table'][0] - 1) ** 2 * {DISTANCE}",
    ],
)
def test_a_declared_or_passing_lack_of_gradient_is_no_fault(tmp_path, body):
    assert not laws.parameters_get_gradients(subject(tmp_path, body))


@pytest.mark.parametrize(("limit", "sound"), [(64, True), (70, False)])
def test_a_table_is_tried_up_to_the_length_that_its_method_accepts(tmp_path, limit, sound):
    refusal = (
        "def check(self, setup):\n    from pe_research.core import UsageError\n"
        f"    if setup.span > {limit}:\n        raise UsageError('too long')\n"
    )
    body = refusal + TABLE + BIAS + f"params['table'][{DISTANCE}.astype(int)]"
    assert (not laws.indices_are_in_range(subject(tmp_path, body))) == sound


def test_the_command_reports_an_exception_with_its_line(tmp_path, capsys):
    assert main(["check", "broken", "--plugin", plugin(tmp_path, BIAS + "params['absent']")]) == 1
    printed = capsys.readouterr()
    assert "FAILED decoder: padding" in printed.out and "KeyError at broken.py:9" in printed.out
    assert "Traceback" not in printed.out + printed.err


def test_the_command_refuses_a_bad_spec(capsys):
    assert main(["check", "rope(rotary_width=3)"]) == 2
    assert "pairs of channels" in capsys.readouterr().err
