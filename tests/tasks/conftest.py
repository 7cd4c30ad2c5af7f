import pytest
from pictures import write

from pe_research.tasks.text.text import Text


@pytest.fixture
def text_of(tmp_path, monkeypatch):
    """A task for new files: {name: contents} is a folder, and a name with contents is a file."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    roots = (tmp_path / str(number) for number in range(99))

    def make(files, data=None, **options):
        named = files if data is None else {files: data}
        encoded = {name: d.encode() if isinstance(d, str) else d for name, d in named.items()}
        root = write(next(roots), encoded)
        return Text(path=root if data is None else f"{root}/{files}", **options)

    return make
