"""Blocks in the rest of the product: specs, laws, plug-ins, sweeps and diagnostics."""

import shlex

import jax
import numpy as np
import pytest
from decoders import decoder, shapes_of
from inspected import model_of, subject_of, tables
from manual import blocks, example
from tiny import TINY, VIT

from pe_research.checking import laws, subject_for
from pe_research.cli import main
from pe_research.core import UsageError, compose, make_key
from pe_research.encodings import known_encodings, parse_encoding
from pe_research.errors import CodeChanged
from pe_research.inspection.diagnostics import diagnose, offered
from pe_research.inspection.relevance import relevance
from pe_research.models.settings import kinds_for
from pe_research.runs.plugins import use_plugins
from pe_research.sweep import check, load, run_sweep
from pe_research.sweep.expansion import expand
from pe_research.sweep.notes import notes_on
from pe_research.training.frozen import unless_frozen

pytestmark = pytest.mark.usefixtures("no_figures")

HYBRID = "llama(delta_layers=[0])"
DECODER = {"model.kind": "decoder", "model.layers": 2, "encoding": "rope"}


def run_of(**overrides):
    return expand(TINY, {k.replace("__", "."): v for k, v in overrides.items()}).runs[0]


def test_a_model_has_one_id_however_it_is_spelled():
    plain = run_of(model__mlp_ratio=2)
    assert run_of(model__mlp_ratio=2.0, model__norm="post", model__block="study()").id == plain.id
    assert run_of(model__mlp_ratio="4/2").id == plain.id
    one = run_of(model__block="llama(tied=True, qk_norm=True)", model__norm="pre")
    other = run_of(model__block=" llama(qk_norm=True,tied=True,head_scale=1)")
    assert one.id == other.id != plain.id and one.settings == other.settings
    assert other.settings["model.norm"] == "pre" and plain.settings["model.norm"] == "post"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.block": "lama"}, "llama"),
        ({"model.block": "llama+gpt2"}, "sweep.model.block"),
        ({"model.block": "llama(mlp='silu')"}, "swiglu"),
        ({"model.block": "llama(norm_bias=False)"}, "no effect with norm='rms'"),
        ({"model.block": "t5(init_std=0.1)"}, "no effect with init='t5'"),
        ({"model.block": "llama(delta_negative=True)"}, "without delta_layers"),
        ({"model.block": "gpt2(mlp='none')", "model.mlp_ratio": 2}, "has no MLP"),
        ({"model.block": "t5(norm_at='both')", "model.norm": "post"}, "contradicts"),
        ({"model.block": "t5", "encoding": "t5(unscaled=True)"}, "sets the scale"),
        ({"model.block": "gpt2(mlp='none')", "encoding": "tape"}, "reads the MLP"),
        ({"model.heads": 4, "model.kv_heads": 3}, "multiple of model.kv_heads"),
        ({"model.heads": 3}, "unless model.head_width"),
        ({"model.mlp_ratio": 0.01}, "no neuron"),
        ({"model.mlp_ratio": "1/0"}, "number"),
        ({"model.prefix_lm": True}, "no effect with model.kind"),
        (DECODER | {"model.prefix_lm": True, "encoding": "cope"}, "sees later ones"),
        ({"model.block": HYBRID}, "left to right"),
        (DECODER | {"model.block": "llama(delta_layers=[2])"}, "layers are 0 to 1"),
        (DECODER | {"model.block": "llama(delta_layers='all')"}, r"layers \[0, 1\] are recurrent"),
        (DECODER | {"model.block": HYBRID, "encoding": "rope(layers=[0, 1])"}, "0 is recurrent"),
        (DECODER | {"model.block": HYBRID, "encoding": "grouped"}, "read them all in order"),
        (DECODER | {"model.block": "llama(delta_layers='all')", "model.kv_heads": 1}, "no effect"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(UsageError, match=message):
        expand(TINY, overrides)


def test_a_vit_takes_any_block_but_no_option_for_tokens():
    weights = shapes_of(expand(VIT, {"model.block": "gpt2"}).runs[0].recipe().model)
    assert "head/kernel" in weights and "block0/query/bias" in weights
    with pytest.raises(UsageError, match="no table of tokens"):
        expand(VIT, {"model.block": "llama(tied=True)"})


def test_a_tied_encoders_blank_shares_no_row_with_an_answer():
    model = run_of(model__block="gpt2", task="cycle_navigation").recipe().model
    assert model.input_vocab < model.output_vocab == model.blank
    assert shapes_of(model)["embedding"][0] == model.blank + 1


def test_train_only_knows_every_layer():
    block = "llama(qk_norm=True, norm_at='both', layer_scale=0.1, delta_layers=[0])"
    recipe = expand(TINY, DECODER | {"model.block": block, "train.only": "norm"}).runs[0].recipe()
    shapes = jax.eval_shape(recipe.model.init, make_key(0))
    free = unless_frozen(recipe, *(jax.tree.map(lambda _, v=v: v, shapes) for v in (True, False)))
    trained = {name for name, own in free["block1"].items() if any(jax.tree.leaves(own))}
    assert trained == {"norm1", "norm2", "post_norm1", "post_norm2", "q_norm", "k_norm"}


@pytest.mark.slow
@pytest.mark.parametrize("block", ["t5", "llama(delta_layers='all', delta_negative=True)"])
def test_a_block_obeys_the_laws(block):
    findings = list(check("none", block=block))
    assert len(findings) >= 8 and not [finding for finding in findings if finding.problem]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoding", "model"),
    [
        ("path(forget_gate=True)", {"block": "llama", "kv_heads": 2, "head_width": 12}),
        ("transformer_xl", {"block": "t5", "kv_heads": 1, "head_width": 12}),
        ("learned", {"block": "gpt2(norm_at='both', qk_norm=True, mlp_dropout=0.2)"}),
        ("anchor+peg+tape", {"block": HYBRID}),
        ("t5+cable+rope", {"block": "neox", "prefix_lm": True}),
    ],
)
def test_an_encoding_obeys_the_laws_in_another_model(encoding, model):
    subject = subject_for(parse_encoding(encoding), "decoder", **model)
    for law in list(laws.LAWS)[:6]:
        assert not laws.LAWS[law](subject), law


@pytest.mark.slow
@pytest.mark.parametrize("name", known_encodings())
def test_every_encoding_fits_heads_of_any_width_and_shared_keys(name):
    """The hooks are blind to all else in a block. Nothing is compiled but the examples."""
    encoding = parse_encoding(name)
    if encoding.unread_schemes:
        encoding = compose(encoding, parse_encoding("sinusoidal+alibi"))
    kinds = [kind for kind in kinds_for(encoding) if kind != "field"]
    kind = "encoder" if "edges" in encoding.needs_tags else "".join(kinds[1:2] or kinds)
    if not kind:
        assert encoding.works_on == ("fields",)
        return
    block = "t5(qk_norm=True, qkv_bias=True)"
    s = subject_for(encoding, kind, block=block, width=24, head_width=16, kv_heads=2)

    def logits(example):
        weights = s.model.init(make_key(0))
        return s.model.logits(weights, example, s.context(example, train=True), s.slots)

    assert jax.eval_shape(logits, s.example).shape == (s.slots, s.model.output_vocab)


PLUGIN = """
import dataclasses
import jax.numpy as jnp
from pe_research.models import Block

@dataclasses.dataclass(frozen=True, kw_only=True)
class Own(Block):
    name = "own"

    def forward(self, x, layer):
        x = x + layer.attention(layer.norm(x, "norm1"))
        {}
        return x + layer.mlp(layer.norm(x, "norm2"))
"""
SHIFT = (
    'x += layer.ctx.select(layer.ctx.within_documents(jnp.pad(layer.whole(x, "own"), '
    "[(1, 0), (0, 0)])[:-1], -1))"
)


def plugin(folder, line):
    (folder / "own.py").write_text(PLUGIN.format(line))
    return [folder / "own.py"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "law", "holds"),
    [
        (SHIFT, "cached decoding", True),
        (SHIFT, "packed documents", True),
        ("x += x.mean(0)", "no leak from the future", False),
        ("x += jnp.pad(x, [(1, 0), (0, 0)])[:-1]", "cached decoding", False),
        ('layer.dense(x, 4, "mlp_unused", False)', "every parameter learns", False),
    ],
)
def test_check_tries_a_block_of_ones_own(tmp_path, line, law, holds):
    use_plugins(plugin(tmp_path, line))
    subject = subject_for(parse_encoding("rope"), "decoder", block="own")
    assert bool(laws.BLOCK_LAWS[law](subject)) != holds


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def forward", "def foward", "Did you mean `forward`"),
        ('name = "own"', 'name = "own"\n    tied = True', "needs a type"),
        ('name = "own"', 'name = "own"\n    mlp: str = "tanh"', "swiglu"),
        ('name = "own"', 'name = "llama"', "both define"),
        ("layer.attention", "", "must call layer.attention"),
        ("layer.mlp", "layer.attention", "twice"),
    ],
)
def test_a_mistake_in_a_block_is_named(tmp_path, old, new, message):
    (tmp_path / "own.py").write_text(PLUGIN.format("").replace(old, new))
    with pytest.raises(UsageError, match=message):
        use_plugins([tmp_path / "own.py"])
        shapes_of(decoder(block="own"))


@pytest.mark.slow
def test_the_block_of_the_manual_passes_its_checks(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sandwich_block.py").write_text(example("sandwich_block.py"))
    for line in "".join(blocks("docs/howto/model.md", "sh")).splitlines():
        assert main(shlex.split(line)[1:]) == 0
    assert capsys.readouterr().out.count("every law holds") == 2


@pytest.mark.slow
def test_blocks_are_swept_and_an_edit_to_ones_own_is_noticed(tmp_path):
    config = TINY | {"sweep": {"model": {"block": ["own", HYBRID]}}}
    overrides, workdir = DECODER | {"eval.lengths": [6], "eval.splits": ["test"]}, tmp_path / "out"
    results = run_sweep(config, workdir, overrides, plugins=plugin(tmp_path, SHIFT), workers=1)
    assert set(results.runs["model.block"]) == {"own", "llama(delta_layers=(0,))"}
    assert set(results.runs.status) == {"done"} and len(results.scores) == 2
    for run_id in results.runs.run_id:
        model = load(workdir, run_id)
        use_plugins([])
        sampled = model.sample([0, 1, 1], 3, temperature=0)
        assert sampled == model.apply([0, 1, 1], sampled[:-1]).argmax(-1).tolist()
    with pytest.raises(CodeChanged, match="model"):
        run_sweep(config, workdir, overrides, plugins=plugin(tmp_path, "x *= 2"), workers=1)


@pytest.mark.parametrize("block", ["llama(qk_norm=True)", "neox(layer_scale=0.5)", "t5"])
def test_relevance_adds_up_to_the_logit_in_any_block(block):
    reader = subject_of(model_of("rope", model__block=block)).reader
    found = reader.measure(relevance, reader.examples, 4)
    logit = found.pop("logit")
    total = sum(part.reshape(4, -1).sum(-1) for part in found.values())
    np.testing.assert_allclose(total, logit, atol=1e-4)


@pytest.mark.slow
def test_diagnostics_number_a_hybrids_layers_by_their_place():
    subject = subject_of(model_of("rope", model__block=HYBRID, model__layers=2))
    findings, skipped = diagnose(subject, offered(subject))
    assert "recurrent" in skipped["pe_lrp"] and len(findings) >= 14
    for name in ("attention_maps", "attention_by_offset", "frequency_usage", "massive_values"):
        assert set(tables(subject, name)[""].layer) == {1}
    assert set(findings["variance_shrinkage"].charts[""].table.layer) == {0, 1, "slope -1"}


@pytest.mark.slow
def test_a_model_with_neither_attention_nor_an_mlp_can_be_inspected():
    model = model_of("learned", model__block="llama(delta_layers='all', mlp='none')")
    findings, skipped = diagnose(subject := subject_of(model), offered(subject))
    assert {"position_probe", "receptive_field", "position_similarity"} <= findings.keys()
    assert "recurrent" in skipped["attention_maps"] and "MLP" in skipped["positional_neurons"]
    found = model.activations([0, 1, 1])
    assert len(found["stream"]) == 2 and not len(found["attention"]) and not len(found["neurons"])


@pytest.mark.parametrize(
    "lines", ["attention_dropout: float = 0.1", "delta_layers: str = 'all'; delta_taps: int = 2"]
)
def test_a_block_with_other_defaults_can_be_scored_and_probed(tmp_path, lines):
    source = PLUGIN.partition("    def forward")[0] + f"    {lines}\n"
    (tmp_path / "own.py").write_text(source)
    use_plugins([tmp_path / "own.py"])
    settings = decoder(block="own").settings.without_dropout().resized(1, 12)
    assert settings.layers == 1 and not settings.design.attention_dropout


def test_a_sweep_says_so_if_a_key_moves_a_published_blocks_norms():
    def notes(block):
        sweep = expand(TINY, {"model.block": block, "model.norm": "post"})
        return " ".join(notes_on(sweep, [], [], []))

    assert "remove model.norm" in notes("llama") and "model.norm" not in notes("study")
