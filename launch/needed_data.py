"""Finds the data that a sweep reads on this machine, and that its snapshot lacks."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from pe_research.runs.run import Run
from pe_research.tasks.data.files import below, expanded
from pe_research.tasks.text.sources import SHAKESPEARE
from pe_research.tasks.text.vocabulary import CHECKPOINT
from pe_research.tasks.vision.data.originals import ORIGINALS


def not_shipped(runs: Iterable[Run], fork: Path, files: Collection[str]) -> dict[str, bool]:
    """Their names, and whether a worker that sees this machine's disks would find each."""
    missing = {}
    for run in {run.program: run for run in runs}.values():
        for name in _local_names(run):
            if (path := expanded(name)).is_absolute():
                missing[name] = True
            elif name not in missing and not _is_shipped(path, fork, files):
                missing[name] = False  # A worker would look for it in the snapshot.
        tfds = getattr(run.task, "tfds", "")
        if tfds and tfds not in (SHAKESPEARE, *ORIGINALS) and not getattr(run.task, "path", ""):
            missing[f"the TFDS set {tfds}"] = True
    return missing


def _local_names(run: Run) -> Iterator[str]:
    """A name that is no file or folder here is one on the Hugging Face Hub."""
    listed = run.task.data_files
    names = [listed] if isinstance(listed, str | Path) else list(listed)
    # A checkpoint's folder is its task's tokenizer too.
    names += [getattr(run.task, option, "") for option in ("path", "tokenizer")]
    texts = (str(name).removeprefix(CHECKPOINT) for name in names if name)
    return (text for text in texts if expanded(text).exists())


def _is_shipped(path: Path, fork: Path, files: Collection[str]) -> bool:
    is_in_fork = path.resolve() == (fork / path).resolve()
    inside = below(path) if path.is_dir() else [path]
    return is_in_fork and all(file.as_posix() in files for file in inside)
