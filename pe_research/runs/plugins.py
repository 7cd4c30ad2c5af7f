"""Encodings and tasks from files outside the package."""

import contextlib
import hashlib
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from pathlib import Path

from pe_research import encodings, tasks
from pe_research.core import Encoding, spec
from pe_research.errors import UsageError, crashed
from pe_research.runs import run
from pe_research.tasks import Task
from pe_research.workdir.folder import Folder

Plugins = Sequence[str | Path]


def use_plugins(paths: Plugins) -> dict[str, bytes]:
    """Makes these the only plug-ins. Returns their sources, by where a workdir keeps them."""
    return _use(_sources(paths))


def use_stored_plugins(workdir: Folder, names: list[str]) -> None:
    _use({Path(str(workdir), name): workdir.read(name) or b"" for name in names})


def use_newest_plugins(workdir: Folder, names: list[str], paths: Plugins) -> dict[str, bytes]:
    """Like `use_plugins`, after stored ones. Of two that define one name, the later is used."""
    sources = {Path(str(workdir), name): workdir.read(name) for name in names}
    for path, source in sources.items():
        if source is None:
            raise UsageError(f"The plug-in {path} is missing. Run its sweep again to restore it.")
    sources |= _sources(paths)
    kept, taken = {}, set[str]()
    for path, source in reversed(sources.items()):
        module = _load(path, source or b"")
        defined = {cls.name for cls in spec.defined_in(module, spec.Named)}
        if not defined & taken:
            kept[path], taken = source or b"", taken | defined
    return _use(dict(reversed(kept.items())))


def _sources(paths: Plugins) -> dict[Path, bytes]:
    if isinstance(paths, str | Path):
        paths = [paths]
    files = [Path(path).expanduser() for path in paths]
    return {file.absolute(): _read(file) for file in files}


def _use(sources: dict[Path, bytes]) -> dict[str, bytes]:
    modules = {_load(path, source): path.name for path, source in sources.items()}
    if list(modules) != spec.PLUGINS:
        spec.PLUGINS[:] = modules
        for cached in (encodings.parse_encoding, run.canonical_specs):
            cached.cache_clear()
    tasks.parse_task.cache_clear()  # A task remembers its data, which may have changed too.
    for name in encodings.known_encodings().keys() & tasks.known_tasks().keys():
        raise UsageError(f"{name!r} names both an encoding and a task. Rename yours.")
    return {f"plugins/{name[-16:]}/{file}": spec.SOURCES[name] for name, file in modules.items()}


@contextlib.contextmanager
def blaming_plugins() -> Iterator[None]:
    """Turns an exception from a plug-in's own code into a message that names its line."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        files = [spec.source_file(module) for module in spec.PLUGINS]
        if not files:
            raise
        passed = {frame.filename for frame in traceback.extract_tb(error.__traceback__)}
        # A wrong signature or annotation leaves no frame in the file.
        culprit = next((file for file in files if str(file) in passed), files[0])
        raise crashed("plug-in", culprit, error) from None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(
            f"Cannot read the plug-in {path}: {error.strerror}. Check the path."
        ) from None


def _load(path: Path, source: bytes) -> str:
    """Imports the file under a name made from its contents, so an edit is another module."""
    name = f"pe_research_plugin_{hashlib.sha256(source).hexdigest()[:16]}"
    if name in spec.SOURCES:
        return name
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise crashed("plug-in", path, error) from None
    if not any([*spec.defined_in(name, Encoding), *spec.defined_in(name, Task)]):
        raise UsageError(
            f"The plug-in {path} adds nothing. It must define a subclass of Encoding or Task that "
            'sets name = "...".'
        )
    spec.SOURCES[name] = source
    return name
