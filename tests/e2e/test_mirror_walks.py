"""What the kernel keeps of a mirror mount, and that no change to the workspace is missed for it."""

import mmap
import os
import random
import shutil
import stat
from pathlib import Path

import pytest

from rig import populate, run, wait_until
from rig.syscalls import outcome

pytestmark = pytest.mark.backends("ssh")


def status_of(path):
    found = os.lstat(path)
    return found.st_mode, found.st_ino, found.st_nlink, found.st_mtime_ns, stat.S_ISDIR(found.st_mode) or found.st_size


def walk(root):
    """Has the kernel keep all that it may."""
    run("find", root, "-ls", check=False)


def answers_for(at, work):
    """About how many requests the daemon has answered meanwhile: each is one write."""
    counters = Path(f"/proc/{at.status()['pid']}/io")

    def writes():
        return int(counters.read_text().split("syscw:")[1].split()[0])

    before = writes()
    work()
    return writes() - before


def test_a_walk_costs_a_few_requests_for_each_folder_and_none_for_its_files(rig, mirror):
    at = mirror({f"a/{folder}/{file}": "" for folder in range(20) for file in range(20)})

    def find():
        assert rig.run("find", "a", "-type", "f", "-printf", "%s", cwd=at.path).stdout == "0" * 400

    at.sync()
    assert answers_for(at, find) < 10 * 20
    wait_until(lambda: answers_for(at, find) < 3 * 20)  # to open and to close each


def test_a_change_in_the_workspace_shows_in_the_very_next_call(mirror):
    at, chance = mirror({"d/a": "a", "d/b/c": "c", "d/e": "e"}), random.Random(1)
    names = ["d/a", "d/e", "d/b/c"]

    def replace(path):
        (at.workspace / "d/new").write_text("x" * chance.randrange(100))
        (at.workspace / "d/new").replace(path)

    def append(path):
        with path.open("a") as file:
            file.write("more")

    def replace_folder(_):
        shutil.rmtree(at.workspace / "d/b")
        populate(at.workspace, {"d/b/c": "new"})

    changes = [
        replace_folder,
        replace,
        append,
        append,
        os.unlink,
        lambda path: path.chmod(chance.choice([0o700, 0o755])),
        lambda path: os.utime(path, (1, chance.randrange(1 << 30))),
        lambda path: path.rename(at.workspace / chance.choice(names)),
        lambda path: os.link(path, at.workspace / chance.choice(names)),
    ]
    looks = [status_of, Path.read_bytes, lambda path: sorted(os.listdir(path))]
    walk(at.path)
    replace_folder(None)
    at.sync()  # the process that takes names from the kernel has started
    for step in range(int(os.environ.get("RANDOM_STEPS", 100))):
        outcome(chance.choice(changes), at.workspace / chance.choice(names))
        (at.workspace / "d/new").unlink(missing_ok=True)
        for name in chance.sample([*names, "d", "d/b"], 5):
            for look in [status_of, chance.choice(looks), status_of]:
                assert outcome(look, at / name) == outcome(look, at.workspace / name), (step, name)


def test_what_no_path_through_the_mountpoint_reaches_follows_too(rig, mirror):
    at = mirror({"d/open": "1", "d/closed": "1", "d/mapped": "1", "d/turns": "", "d/sub/f": ""})
    folder = os.open(at / "d", os.O_PATH)
    try:
        walk(at.path)
        with open(at / "d/open", "rb", buffering=0) as file:
            for size in range(2, 20):
                (at.workspace / "d/open").write_text("x" * size)
                assert os.fstat(file.fileno()).st_size == len(os.pread(file.fileno(), 99, 0)) == size
        (at.workspace / "d/closed").write_text("22")
        wait_until(lambda: os.stat("closed", dir_fd=folder).st_size == 2)

        (at.workspace / "d/turns").unlink()
        shutil.rmtree(at.workspace / "d/sub")
        populate(at.workspace, {"d/turns/f": "", "d/sub": ""})
        at.shell("echo 33 >d/closed")
        assert [os.stat(name, dir_fd=folder).st_size for name in ("closed", "turns/f", "sub")] == [3, 0, 0]
        os.close(os.open("sub", os.O_WRONLY, dir_fd=folder))

        with open(at.workspace / "d/mapped", "r+b") as file, mmap.mmap(file.fileno(), 1) as mapped:
            walk(at.path)
            mapped[0] = ord("2")
            at.sync(check=False)
            assert status_of(at / "d/mapped") == status_of(at.workspace / "d/mapped")
    finally:
        os.close(folder)


def test_what_the_kernel_keeps_follows_the_rules_and_the_sandbox(rig, mirror):
    at = mirror({f"d/{name}/f": "HOST" for name in ("ignored", "hermit", "venv", "excluded", "plain", "tracked")})
    rig.run("git", "init", "-q", cwd=at.workspace)

    def hosts(name):
        """Whether the mount shows the host's file, which the sandbox may have a copy of."""
        found = outcome(status_of, at / f"d/{name}/f")
        return found == status_of(at.workspace / f"d/{name}/f")

    for name, file, text in [
        ("ignored", "d/.gitignore", "ignored\n"),
        ("hermit", ".hermitignore", "hermit\n"),
        ("venv", "d/venv/pyvenv.cfg", ""),
    ]:
        walk(at / "d")
        assert hosts(name)
        (at.workspace / file).write_text(text)
        assert not hosts(name)
    walk(at / "d")
    (at.workspace / ".git/info/exclude").write_text("excluded\ntracked\n")
    wait_until(lambda: not hosts("excluded"))
    for git, shown in ("add -f", True), ("rm -qf --cached", False):
        walk(at / "d")
        rig.run("git", *git.split(), "d/tracked/f", cwd=at.workspace)
        assert hosts("tracked") == shown

    walk(at / "d")
    at.shell("echo BOX >d/plain/.env")
    assert sorted(os.listdir(at / "d/plain")) == [".env", "f"]
    at.shell("touch d/plain/pyvenv.cfg")
    assert not hosts("plain")


@pytest.mark.parametrize("folder", ["out", "out/a"])
@pytest.mark.parametrize("command", ["rm -r {0}", "mv {0} kept/b", "mv {0} kept/b; mkdir {0}"])
def test_the_kernel_lets_go_of_a_folder_that_is_gone_from_the_sandbox(mirror, command, folder):
    """Or else it, and the daemon, would keep all that was ever seen below that folder."""
    at = mirror({".gitignore": "out/\nkept/\n"})
    at.shell("mkdir -p out/a/deep kept && touch out/a/deep/f")
    walk(at.path)
    gone, kept = (os.open(at / name, os.O_PATH) for name in (folder, "kept"))
    try:
        at.shell(command.format(folder) + "; touch kept/new")
        # These links tell what the kernel has, without a lookup.
        assert os.readlink(f"/proc/self/fd/{gone}") == f"{at / folder} (deleted)"
        assert os.readlink(f"/proc/self/fd/{kept}") == str(at / "kept")
    finally:
        os.close(gone)
        os.close(kept)
