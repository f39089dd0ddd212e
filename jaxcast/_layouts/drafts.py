"""Replacing a file only once the new one is whole, and clearing away what killed saves left."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_PREFIX, _LOCK = ".saving-", ".lock"
#: Another machine's lock may not show here, so a draft of another file is left alone this long.
_ABANDONED_SECONDS = 24 * 60 * 60


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, in a hidden folder, and then moves that file to `path`."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: make the folder {path.parent} first.")
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder. Name a file, such as {path / 'model.safetensors'}."
        )
    for old in path.parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # It is another user's, or its save has just ended.
            _clear_if_abandoned(old, path.name)
    with (
        tempfile.TemporaryDirectory(dir=path.parent, prefix=_PREFIX) as folder,
        Path(folder, _LOCK).open("wb") as lock,
    ):
        _try_lock(lock)
        draft = Path(folder, path.name)
        draft.touch()
        # Safetensors makes a file that only its owner can read, so the usual mode is put back.
        mode = (path if path.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)


def _clear_if_abandoned(folder: Path, name: str) -> None:
    is_old = time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS
    if folder.is_symlink() or not (is_old or (folder / name).exists()):
        return
    with (folder / _LOCK).open("ab") as lock:
        is_abandoned = _try_lock(lock)
    if is_abandoned:
        shutil.rmtree(folder)


def _try_lock(file: IO[bytes]) -> bool:
    """False if a running save holds the lock. The system frees that of a killed one."""
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # Some file systems have no locks.
    return True
