"""Disks that fill up or lose power. Mounting them takes root; the rig unmounts them when it closes."""

import fcntl
import os
import struct
from pathlib import Path

from rig.host import Rig
from rig.processes import run

EXT4_IOC_SHUTDOWN, EXT4_GOING_FLAGS_NOLOGFLUSH = 0x8004587D, 2


def small_disk(rig: Rig, kib: int = 1024) -> Path:
    """An empty tmpfs of that size."""
    path = rig.folder("disk")
    run("mount", "-t", "tmpfs", "-o", f"size={kib}k", "small-disk", path)
    return path


def fill_up(folder: Path) -> Path:
    """Takes all the free space of the disk under `folder`. Removing the returned file gives it back."""
    filler = folder / "filler"
    run("dd", "if=/dev/zero", f"of={filler}", "bs=4k", "oflag=append", "conv=notrunc", check=False)
    return filler


class Ext4Disk:
    """A real ext4 at `path`, on a loop device.

    Between cut_power() and restart() every call on it fails, so end whatever uses it there, as the cut would have.
    """

    def __init__(self, rig: Rig, mib: int = 128) -> None:
        self.path, self._image = rig.folder("disk"), rig.folder("image") / "ext4"
        run("mkfs.ext4", "-q", "-b", "4096", "-m", "0", "-E", "nodiscard", self._image, f"{mib}M")
        self._mount()

    def _mount(self) -> None:
        run("mount", "-o", "loop,noinit_itable", self._image, self.path)

    def flush(self) -> None:
        """Makes all that was written so far survive a cut."""
        run("sync", "--file-system", self.path)

    def cut_power(self) -> None:
        """Cuts at the worst moment: the journal has stored every name, and unflushed content is still in memory."""
        fd = os.open(self.path / "lost+found/commit", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        try:
            os.write(fd, b"an fsync of any file commits the whole journal")
            os.fsync(fd)
        except OSError:  # a full disk loses power all the same
            pass
        fcntl.ioctl(fd, EXT4_IOC_SHUTDOWN, struct.pack("I", EXT4_GOING_FLAGS_NOLOGFLUSH))
        os.close(fd)

    def restart(self) -> None:
        """Mounts what had reached the disk. It is a copy, since a process or a namespace may still hold the old one."""
        copy = self._image.with_name("copy")
        run("cp", "--sparse=always", self._image, copy)
        run("umount", "--lazy", self.path)
        copy.replace(self._image)
        self._mount()
