"""What every child process needs in its environment."""

import os
from pathlib import Path


def python_path() -> str:
    """A PYTHONPATH on which a child imports this very package, wherever it was found."""
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    return os.pathsep.join(filter(None, paths))
