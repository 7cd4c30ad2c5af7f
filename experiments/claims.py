"""What each experiment tests. A filter maps columns of curves.csv to the values that it keeps."""

import dataclasses
from typing import Any

Filter = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Claim:
    """On the rows that `where` keeps, `better` beats `worse`, which may be a fixed score.

    If the metric is a share, a baseline masters its training size at a mean of `mastered`.
    """

    text: str
    better: Filter
    worse: Filter | float
    where: Filter
    mastered: float = 0.95


def named(encoding: str, extension: str = "") -> Filter:
    return {"encoding": encoding, "extension": extension}


def with_base(name: str) -> Filter:
    return named(f"{name}(base=100)")


def at(metric: str, *lengths: int) -> Filter:
    return {"metric": metric, "axis": "length", "x": lengths}


def randomized(options: str = "", base: str = "transformer_xl", longest: int = 128) -> Filter:
    return named(f"randomized(max_position={longest}{', ' * bool(options)}{options})+{base}")


_SOLVED = 0.9
_PEOPLE_ON_FASHION = 0.835  # The crowd-sourced accuracy in the README of Fashion-MNIST.
_STUDY = at("accuracy", 14, 20, 30, 40)
_RELEASED = "per_layer=True, distances=True"
_TWICE = at("exact_match", 9, 10, 11, 12, 14, 16)
_COUPLED = named("coupled(max_position=69)") | {"width": 256}
_SUMS = at("exact_match", 15, 20, 30, 45, 67)
_SPARSE = {"metric": "accuracy", "axis": "density", "x": 0.98, "x2": 64}
_SLIDING = {"protocol": "sliding stride=half span=16384"}
_TEXT = at("bits_per_byte", 128, 256, 512, 1024) | _SLIDING
_RESIZED = {"metric": "accuracy", "protocol": "resize examples=2000", "axis2": ""}
_DEPTHS = {"metric": "exact_match", "axis": "depth", "x2": (48, 96, 192, 384, 768)}
_MORE_FRAMES = at("accuracy", 5, 8)
_LARGER_FRAMES = {"metric": "accuracy", "axis": "side", "x": 4, "x2": 3}
_GRAPHS = at("accuracy", 12, 18, 24)
_BETWEEN = {"metric": "psnr", "axis": "resolution", "x": (128, 256)}
_FOURIER = "fourier(sigma={}, frequencies=128)".format
_REMEDIES = "pine hidden_scale found_in_the_middle sofa attnrank structured_prompting"

# By the file of curves.
CLAIMS = {
    "log_scaling/curves.csv": [
        Claim(
            f"Scaled attention beats plain at {length:,} bits",
            named("marked+ssmax(learned=False)"),
            named("marked"),
            at("accuracy", length),
        )
        for length in (100, 1000)
    ],
    "randomized_tasks/curves.csv": [
        Claim(f"Randomized `{base}` beats plain", randomized(base=base), named(base), _STUDY)
        for base in ("rope", "transformer_xl")
    ],
    "randomized_slice/curves.csv": [
        Claim(
            f"Randomized `{base}` beats plain on `{task}`",
            named(f"randomized({options})+{base}"),
            named(base),
            at("accuracy", 50, 100, 200, 350, 500) | {"task": task},
        )
        for task, base, options in [
            ("even_pairs", "rope", "per_layer=True"),
            ("even_pairs", "transformer_xl", f"{_RELEASED}, clamp_right=True"),
            ("bucket_sort", "rope", "per_layer=True"),
        ]
    ],
    "randomized_ablations/curves.csv": [
        Claim("Sorted draws beat unsorted ones", randomized(), randomized("sort=False"), _STUDY),
        Claim("A range of 128 beats 2,048", randomized(), randomized(longest=2048), _STUDY),
        Claim(
            "The released scheme is better without its defect",
            randomized(_RELEASED),
            randomized(f"{_RELEASED}, clamp_right=True"),
            _STUDY,
        ),
    ],
    "decoder_encodings/curves.csv": [
        Claim(f"`none` beats `{other}`", named("none"), named(other), _TWICE)
        for other in ("t5", "alibi", "rope(rotary_width=8)", "sinusoidal")
    ],
    "position_coupling/curves.csv": [
        Claim(
            "Coupling beats shifted learned positions",
            _COUPLED,
            named("shifted(max_position=210)+learned"),
            _SUMS,
        ),
        Claim("Coupling beats `none`", _COUPLED, named("none"), _SUMS),
        *(
            Claim(f"Coupling is above 0.9 at {n} digits", _COUPLED, _SOLVED, at("exact_match", n))
            for n in (20, 67)
        ),
    ],
    "flip_flop/curves.csv": [
        Claim(f"CoPE with {keys} keys beats RoPE", named(spec), named("rope"), _SPARSE)
        for keys, spec in [
            ("shared", "cope(num_positions=129)"),
            ("separate", "cope(num_positions=129, separate_keys=True)"),
        ]
    ],
    "language_models/curves.csv": [
        *(
            Claim(f"`alibi` beats `{other}`", named("alibi"), named(other), _TEXT)
            for other in ("sinusoidal", "rope", "t5")
        ),
        *(
            Claim(
                f"YaRN beats plain `rope` at {factor} times the length",
                named("rope", f"yarn(factor={factor})"),
                named("rope"),
                at("bits_per_byte", 64 * factor) | _SLIDING,
            )
            for factor in (4, 16)
        ),
    ],
    "vit_scales/curves.csv": [
        Claim(
            "`rope_mixed` beats `learned_2d` on larger images",
            named("rope_mixed"),
            named("learned_2d"),
            _RESIZED | {"x": (42, 49, 56, 63), "layers": 4},
            mastered=_PEOPLE_ON_FASHION,
        )
    ],
    "passkey/curves.csv": [
        *(
            Claim(f"`bam` beats `{other}`", named("bam"), named(other), _DEPTHS)
            for other in ("alibi", "rope", "none")
        ),
        Claim("`bam` is above 0.9 at 768", named("bam"), _SOLVED, _DEPTHS | {"x2": 768}),
    ],
    "mixed_sequences/curves.csv": [
        Claim(f"`{one}` beats `{other}` {words}", with_base(one), with_base(other), where)
        for one, other, words, where in [
            ("mrope", "rope", "on larger frames", _LARGER_FRAMES),
            ("mrope_interleaved", "rope", "on larger frames", _LARGER_FRAMES),
            ("mrope_interleaved", "mrope", "on more frames", _MORE_FRAMES),
            ("hope", "mrope", "on more frames", _MORE_FRAMES),
        ]
    ],
    "graphs/curves.csv": [
        Claim(f"`{name}` beats `laplacian`", named(name), named("laplacian"), _GRAPHS)
        for name in ("magnetic_laplacian(k=8)", "directional_walk")
    ],
    "fields/curves.csv": [
        Claim(
            f"`fourier` with sigma 6 beats {words}",
            named(_FOURIER(6)),
            named(other),
            _BETWEEN | {"task": "rings"},
        )
        for words, other in [
            ("`none`", "none"),
            *((f"sigma {sigma}", _FOURIER(sigma)) for sigma in (1, 40)),
        ]
    ],
    "position_bias/curves.csv": [
        Claim(f"`{name}` helps", named("rope", name), named("rope"), _DEPTHS | {"x2": 8})
        for name in _REMEDIES.split()
    ],
}

# Where the training signal or the block is not the paper's, which no curve can show.
UNLIKE_THE_PAPER = {
    "language_models/curves.csv": "The block is not the papers'.",
    "passkey/curves.csv": "The paper trains on text, and this on the passkey itself.",
    "mixed_sequences/curves.csv": "The papers train language models on real video.",
    "graphs/curves.csv": "The block and the training have not been matched to the paper's.",
    "fields/curves.csv": "The paper fits photographs, and this a drawn pattern.",
    "position_bias/curves.csv": "The papers' models are pretrained on text, and these on the task.",
}
