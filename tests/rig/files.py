"""Making and comparing trees of files."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path


def populate(root: Path, files: Mapping[str, str | bytes]) -> Path:
    """Writes `files` below `root`, with the folders that they need."""
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def contents(root: Path) -> dict[str, bytes]:
    """Every regular file below `root`, by its relative path."""
    found = {}
    for folder, _, names in os.walk(root):
        for path in (Path(folder, name) for name in names):
            with contextlib.suppress(FileNotFoundError):  # a temporary file, renamed meanwhile
                if not path.is_symlink() and path.is_file():
                    found[str(path.relative_to(root))] = path.read_bytes()
    return found
