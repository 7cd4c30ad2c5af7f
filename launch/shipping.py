"""What the launchers share: checking a sweep here, and packing it to run somewhere else."""

import argparse
import contextlib
import dataclasses
import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import pe_research
from pe_research.cli.arguments import parse
from pe_research.errors import UsageError

LAUNCH = Path(__file__).resolve().parent
FORK = LAUNCH.parent
EXTRAS = ".launch"  # The folder of a snapshot that holds what is not part of the fork.
TPU_CHIP_BOUNDS = {1: "1,1,1", 4: "2,2,1", 8: "2,4,1"}  # By the number of chips on a host.
_LARGEST_SNAPSHOT = 100e6


@dataclasses.dataclass(frozen=True)
class Shipment:
    """A checked sweep. Its command runs in the folder where its files are unpacked."""

    files: dict[str, bytes]
    command: list[str]  # What follows `pe-research`, but for the rank and the world size.
    revision: str
    workdir: str
    run_ids: frozenset[str]
    units: int
    untracked: list[str]  # Those of `files` that git does not track.
    left_behind: list[str]

    def archive(self) -> bytes:
        """A zip file that depends on nothing but the files' names and contents."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, contents in sorted(self.files.items()):
                archive.writestr(zipfile.ZipInfo(name), contents, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()

    def summary(self, workers: int) -> str:
        megabytes = sum(map(len, self.files.values())) / 1e6
        idle = f" {workers - self.units:,} will be idle." if workers > self.units else ""
        lists = {"Untracked files that go": self.untracked, "Left behind": self.left_behind}
        named = "".join(
            f"\n{label}: {str(names)[1:-1]}." for label, names in lists.items() if names
        )
        return (
            f"Runs: {len(self.run_ids):,}. Units: {self.units:,}. Workers: {workers:,}.{idle}\n"
            f"Snapshot: {len(self.files):,} files, {megabytes:.1f} MB. "
            f"Revision: {self.revision or 'none'}.{named}"
        )

    def verdict(self) -> int:
        """The launcher's exit status, from the workdir and not from what the workers say."""
        from pe_research.sweep import status

        try:
            runs = status(self.workdir)
        except UsageError as error:
            say(f"{error} Is it a bucket, or a folder that every machine shares?")
            return 1
        finished = self.run_ids & set(runs.run_id[runs.status.isin(["done", "diverged"])])
        say(f"{len(finished):,} of {len(self.run_ids):,} runs are finished in {self.workdir}.")
        if finished != self.run_ids:
            say("`pe-research status` tells more, and the same launch goes on with the rest.")
        return int(finished != self.run_ids)


def launcher_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        usage="%(prog)s [options] --config NAME|FILE --workdir DIR [sweep arguments]",
        epilog="All other arguments are those of `pe-research sweep`. See docs/howto/launch.md.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="check the sweep, print what would run, and stop"
    )
    return parser


def prepare(arguments: Sequence[str]) -> Shipment:
    """Checks the arguments of `pe-research sweep`, and takes the snapshot. Writes nothing."""
    taken = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--config", "--workdir", "--plugin", "--rank", "--world-size"):
        taken.add_argument(flag)
    given, others = taken.parse_known_args([a for a in arguments if not a.startswith("--config.")])
    if given.rank is not None or given.world_size is not None:
        raise UsageError("The launcher sets --rank and --world-size. Remove them.")
    sweep = parse(["sweep", *arguments])
    if sweep.workers is not None and sweep.workers < 1:
        raise UsageError(f"--workers must be 1 or more, not {sweep.workers}.")
    installed = Path(pe_research.__file__).resolve().parents[1]
    if installed != LAUNCH.parent:
        raise UsageError(
            f"This Python would check the code in {installed}, but ship that in {LAUNCH.parent}. "
            "Run `make install` in the second, and use its .venv/bin/python."
        )

    # These import JAX, which takes seconds.
    import jax

    from pe_research.runs.plugins import blaming_plugins, use_plugins
    from pe_research.sweep import planning, vetting
    from pe_research.sweep.expansion import expand
    from pe_research.workdir.store import Workdir
    from pe_research.workers import provenance

    # A worker may need this machine's accelerators. Not by a variable, which jobs would inherit.
    jax.config.update("jax_platforms", "cpu")
    use_plugins(sweep.plugins)
    with blaming_plugins():
        checked = expand(sweep.config, sweep.overrides)
        store = Workdir.open(sweep.workdir, may_be_new=True)
        vetting.vet(checked, store)
        planning.compatible_units(checked, store, sweep.changed_code)
    workdir = str(store.folder)

    # Resolved, since a Python config may read files or variables that only this machine has.
    config = f"{EXTRAS}/config.json"
    plugins = {
        f"{EXTRAS}/plugins/{number}/{path.name}": path.expanduser().read_bytes()
        for number, path in enumerate(map(Path, sweep.plugins))
    }
    command = ["sweep", f"--config={config}", f"--workdir={workdir}"]
    files, untracked, left_behind = _fork_files(workdir)
    return Shipment(
        files=files | plugins | {config: json.dumps(checked.config).encode()},
        command=[*command, *(f"--plugin={name}" for name in plugins), *others],
        revision=provenance.revision(),
        workdir=workdir,
        run_ids=frozenset(run.id for run in checked.runs),
        units=len(planning.group(checked.runs, checked.engine.population)),
        untracked=untracked,
        left_behind=left_behind,
    )


def _listed(*options: str) -> set[str]:
    command = ["git", "ls-files", "-z", "--exclude-standard", *options]
    listing = subprocess.run(command, cwd=FORK, capture_output=True)
    names = set(os.fsdecode(listing.stdout).split("\0")) - {""}
    if "--others" in options and "pyproject.toml" not in names:
        raise UsageError(
            f"git lists no checkout in {FORK}, so there is no telling what to ship. Run `git init` "
            f"there. {os.fsdecode(listing.stderr)}".strip()
        )
    return names


def _fork_files(workdir: str) -> tuple[dict[str, bytes], list[str], list[str]]:
    """The files that git does not ignore, the untracked among them, and those that must stay.

    Hidden files often hold secrets, so only tracked ones go. A link goes only if its target does.
    """
    require_program("git", "Install it.")
    names, tracked, root = _listed("--cached", "--others"), _listed("--cached"), FORK.resolve()
    results = Path(workdir).resolve()
    names = {
        n for n in names if os.path.lexists(root / n) and not (root / n).is_relative_to(results)
    }
    safe = {root / name for name in names if name in tracked or "/." not in f"/{name}"}
    paths = {n: root / n for n in names if root / n in safe and (root / n).is_file()}
    sizes = {name: path.stat().st_size for name, path in paths.items() if path.resolve() in safe}
    if sum(sizes.values()) > _LARGEST_SNAPSHOT:
        raise UsageError(
            f"The snapshot would be over {_LARGEST_SNAPSHOT / 1e6:.0f} MB. Add data and results to "
            f".gitignore; the largest file is {max(sizes, key=sizes.__getitem__)}."
        )
    files = {name: paths[name].read_bytes() for name in sizes}
    return files, sorted(files.keys() - tracked), sorted(names - files.keys())


def tpu_isolation(chips: int) -> dict[str, str]:
    """The variables that make one host of a TPU slice a system of its own."""
    return {
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": TPU_CHIP_BOUNDS[chips],
        "TPU_VISIBLE_CHIPS": ",".join(map(str, range(chips))),
        "CLOUD_TPU_TASK_ID": "0",
    }


def check_passed_on(flags: Sequence[str], reserved: Sequence[str]) -> None:
    """Checks the flags that a user adds to a command of the launcher's."""
    for flag in flags:
        name = flag.partition("=")[0]
        if not name.startswith("--") or len(name.split()) > 1 or name == "--":
            raise UsageError(f"Cannot pass on {flag!r}. Give one flag, as --NAME or --NAME=VALUE.")
        if name in reserved:
            raise UsageError(f"The launcher sets {name} itself. Remove {flag}.")


def require_program(name: str, remedy: str) -> None:
    if not shutil.which(name):
        raise UsageError(f"There is no `{name}` on the PATH. {remedy}")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number from 1 up, not {text!r}")
    return int(text)


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # A closed terminal must not stop the cleaning up.
        print(text, file=sys.stderr, flush=True)


def exit_status(main: Callable[[Sequence[str]], int], argv: Sequence[str]) -> int:
    """Runs a launcher, with the exit statuses of `pe-research`."""
    try:
        return main(argv)
    except (UsageError, OSError) as error:
        say(f"launch: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        say("Stopped. The same launch goes on from the last checkpoints.")
        return 130
