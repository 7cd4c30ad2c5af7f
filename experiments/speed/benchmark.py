"""Times our trainer, beside nanoGPT and the study's code if given. See docs/reference/speed.md."""

import argparse
import json
import os
from pathlib import Path

import machine
from against_nanogpt import intel_kernels, scoring, seeds, steps
from against_study import rates, starts
from tables import markdown

PARTS = {part.__name__: part for part in (steps, seeds, scoring, rates, starts)}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nanogpt", type=Path, help="a checkout of nanoGPT")
    parser.add_argument("--released", type=Path, help="a checkout of the study's code")
    parser.add_argument("--out", type=Path, default=Path("out/speed"), help="a folder for results")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--members", type=int, nargs="+", help="population sizes for `rates`")
    parser.add_argument(
        "--intel-kernels",
        action="store_true",
        help="time nanoGPT again, with MKL's kernels for Intel's CPUs; needs Linux and cc",
    )
    options = parser.parse_args()
    if options.intel_kernels and not options.nanogpt:
        parser.error("--intel-kernels needs --nanogpt.")
    if min([options.rounds, *(options.members or [])]) < 1:
        parser.error("--rounds and --members must be 1 or more.")
    peers = [
        ("nanogpt", "model.py", "nanoGPT", "torch"),
        (
            "released",
            "experiments/example.py",
            "randomized_positional_encodings",
            "its requirements",
        ),
    ]
    for peer, file, name, needs in peers:
        if checkout := getattr(options, peer):
            if not (checkout / file).exists():
                parser.error(f"{checkout} is no checkout of {name}.")
            try:
                machine.alone(f"{peer}.require", checkout)
            except ImportError as error:
                parser.error(f"{error}. For {name}, install {needs}.")
    return options


def main() -> None:
    options = parse()
    options.out = options.out.absolute()
    options.out.mkdir(parents=True, exist_ok=True)
    about, file = machine.alone("ours.describe"), options.out / "speed.json"
    if options.nanogpt and about["backend"] != "cpu":
        raise SystemExit(
            "nanoGPT is timed on a CPU only. Omit --nanogpt, or set JAX_PLATFORMS=cpu."
        )
    results = json.loads(file.read_text()) if file.exists() else {}
    if results.get("machine", about) != about:
        raise SystemExit(f"{file} is from another machine. Choose another --out.")
    results["machine"] = about
    if options.nanogpt:
        results["torch"] = machine.alone("nanogpt.require", options.nanogpt)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(options.out / "cache")
    for name in options.only:
        print(f"Timing {name}.", flush=True)
        results[name] = list(PARTS[name](options, about))
        if options.intel_kernels and PARTS[name] in (steps, seeds, scoring):
            with intel_kernels(options.out):
                results.setdefault("intel_kernels", {})[name] = list(PARTS[name](options, about))
        file.write_text(json.dumps(results, indent=1) + "\n")
    print(markdown(results))


if __name__ == "__main__":
    main()
