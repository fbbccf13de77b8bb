"""System calls that Python's os module lacks, and a way to compare outcomes."""

import ctypes
import errno
import os
from collections.abc import Callable
from pathlib import Path

RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE = 1, 2
AT_FDCWD = -100

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def rename(source: Path, target: Path, flags: int) -> None:
    _check(_libc.renameat2(AT_FDCWD, bytes(source), AT_FDCWD, bytes(target), flags))


def fallocate(fd: int, mode: int, offset: int, length: int) -> None:
    _check(_libc.fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length)))


def outcome(call: Callable[..., object], *arguments: object) -> object:
    """What the call returns, or its error's name, such as "ENOENT"."""
    try:
        return call(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def fsync_path(path: os.PathLike[str]) -> None:
    """For a file or a folder."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
