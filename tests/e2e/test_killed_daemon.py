"""A daemon that is killed while the kernel holds up one of its notices still exits, and frees the mount's callers."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rig import Mount, alive, populate, wait_until

pytestmark = pytest.mark.backends("ssh")

# It maps a file, and reads its last page when it is told to.
MAPPER = """
import mmap, sys
file = open(sys.argv[1], "rb")
pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
print(flush=True)
input()
pages[-1]
"""


def notice_helpers(rig):
    return [pid for pid, argv in rig.processes().items() if "--notice-helper" in argv]


def is_held_up(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("D")


def cause_a_notice(at):
    at.shell("mkdir made")
    assert (at / "made").is_dir()
    at.shell("rmdir made")
    assert not (at / "made").exists()
    (helper,) = notice_helpers(at.rig)
    return helper


def kill_during_the_notice(at, change, start_calls):
    """The helper is stopped until the calls have their locks, and wait behind a frozen link."""
    daemon, helper = at.status()["pid"], cause_a_notice(at)
    os.kill(helper, signal.SIGSTOP)
    received = at.link()["bytes_received"]
    change()
    wait_until(lambda: at.link()["bytes_received"] > received)
    at.sandbox.relay.freeze()
    callers = start_calls()
    wait_until(lambda: sum(is_held_up(caller.pid) for caller in callers) >= max(1, len(callers) - 1))
    os.kill(helper, signal.SIGCONT)
    wait_until(lambda: is_held_up(helper))
    os.kill(daemon, signal.SIGKILL)
    assert all(caller.wait(20) != 0 for caller in callers)
    wait_until(lambda: not alive(daemon) and not alive(helper))
    at.sandbox.relay.thaw()
    return Mount(at.rig, at.sandbox, at=at.path)


def test_a_notice_about_a_name_that_is_behind_several_calls(rig, sandbox, mount):
    populate(sandbox.root, {"d/removed": ""})
    at = mount()
    os.kill(cause_a_notice(at), signal.SIGKILL)
    at.shell("mkdir gone")
    assert (at / "gone").is_dir()
    at.shell("rmdir gone")
    assert ((at / "gone").exists(), (at / "d/removed").exists()) == (False, True)
    at = kill_during_the_notice(
        at, (sandbox.root / "d/removed").unlink, lambda: [rig.start("mkdir", at / "d" / name) for name in "abc"]
    )
    assert "removed" not in os.listdir(at / "d")


def test_a_notice_about_pages_that_are_being_read(rig, sandbox, mount):
    populate(sandbox.root, {"d/file": bytes(8 << 20)})
    at = mount()
    reader = rig.start(sys.executable, "-c", MAPPER, at / "d/file", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    reader.stdout.readline()

    def read():
        os.write(reader.stdin.fileno(), b"\n")
        return [reader]

    at = kill_during_the_notice(at, lambda: os.truncate(sandbox.root / "d/file", 9 << 20), read)
    assert (at / "d/file").stat().st_size == 9 << 20
