"""While files and folders come and go behind the mount, calls meet only the errors of a local disk."""

import contextlib
import os
import signal
import sys

import pytest

from rig import Mount, contents, populate, wait_until
from rig.sandboxes import ssh
from rig.syscalls import outcome

pytestmark = [pytest.mark.backends("ssh"), pytest.mark.link(rtt_ms=10)]

# It stops in the end, since a slow machine hardly gets through a walk while it goes on.
SWITCH_BRANCHES = (
    "for i in $(seq 200); do git checkout -q main; git checkout -q other; echo >> ../switches; done; sleep 600"
)
WALKS = ["grep -rc --exclude-dir=.git needle .", "ls -lR", "find d? -type f -exec cat {} +"]
KEEP_REPLACING = """
import os, time
while True:
    with open("draft", "w") as draft:
        draft.write("theirs")
    os.rename("draft", "hot")
    time.sleep(0.002)
"""
WRITING_FLAGS = [os.O_WRONLY | os.O_TRUNC, os.O_WRONLY | os.O_APPEND, os.O_WRONLY, os.O_RDWR, os.O_RDWR | os.O_TRUNC]


@pytest.fixture
def served(rig, sandbox, mode):
    """Mounts `files`, and also returns the folder that the mount serves."""

    def mounted(files):
        behind = populate(rig.folder("host") / "workspace" if mode == "mirror" else sandbox.root, files)
        return Mount(rig, sandbox, mode=mode, workspace=behind if mode == "mirror" else None), behind

    return mounted


@contextlib.contextmanager
def running(rig, *argv, cwd):
    with rig.start(*argv, cwd=cwd, start_new_session=True) as process:
        try:
            yield
            assert process.poll() is None
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.plain_build  # a sanitized daemon falls minutes behind the sandbox's changes
@pytest.mark.timeout(300)
def test_walks_during_a_checkout_meet_only_missing_files(rig, served):
    at, behind = served({f"d{i % 10}/sub/f{i}": "needle\n" * (50 if i % 50 else 40_000) for i in range(100)})
    script = "git init -qb main; ln -s sub/f9 d9/link; git add .; git commit -qm a; git checkout -qb other"
    rig.run("sh", "-ec", f"{script}; sed -i s/n/N/ d?/sub/*; git rm -rqf d[5-9]; git commit -qam b", cwd=behind)
    switches, said, walks = populate(behind.parent, {"switches": ""}) / "switches", set(), 0
    with running(rig, "sh", "-c", SWITCH_BRANCHES, cwd=behind):
        while walks < 4 or switches.stat().st_size < 20:
            walks += 1
            # Each `sort` keeps one program's complaints from landing inside another's.
            script = "".join(f"{walk} 2>&1 >/dev/null | sort & " for walk in WALKS) + "wait"
            lines = rig.run("sh", "-c", script, cwd=at.path, env={"LC_ALL": "C"}).stdout.splitlines()
            said |= {line for line in lines if not line.endswith(": No such file or directory")}
    assert not said


def test_a_folder_that_is_removed_under_a_process_is_empty(rig, served):
    at, behind = served({"folder/file": ""})
    folder = os.open(at / "folder", os.O_RDONLY)
    assert os.listdir(folder) == ["file"]
    script = "echo ready; read go; stat -c %h .; cat file; touch new; mkdir made"
    sitter = rig.start("sh", "-c", script, cwd=at / "folder", stdin=-1, stdout=-1, stderr=-1, text=True)
    assert sitter.stdout.readline() == "ready\n"  # a shell that starts in a removed folder complains of that too
    rig.run("rm", "-r", behind / "folder")
    at.sync(check=False)
    assert (os.fstat(folder).st_nlink, os.listdir(folder)) == (0, [])
    assert outcome(lambda: os.stat("file", dir_fd=folder)) == "ENOENT"
    os.close(folder)
    output, errors = sitter.communicate("\n")
    assert (output, errors.count("No such file or directory")) == ("0\n", 3), errors


@pytest.mark.concurrent
def test_a_file_that_keeps_being_replaced_can_be_written_and_changed(rig, served):
    at, behind = served({"hot": "theirs"})
    with running(rig, sys.executable, "-c", KEEP_REPLACING, cwd=behind):
        for create in [0, os.O_CREAT] * 3:
            for flags in WRITING_FLAGS:
                fd = os.open(at / "hot", flags | create)
                os.write(fd, b"ours")
                assert os.fstat(fd).st_size >= 4
                os.close(fd)
            os.chmod(at / "hot", 0o644)
            os.truncate(at / "hot", 6)
    assert at.status()["lost_writes"] == []


@pytest.mark.parametrize(("flags", "result"), [(os.O_TRUNC, b"ours"), (os.O_APPEND, b"theirs, ours")])
def test_a_write_that_crosses_a_replacement_on_the_link_goes_to_the_new_file(mount, sandbox, flags, result):
    populate(sandbox.root, {"log": "old", "draft": "theirs, "})
    at = mount()
    contents(at.path)
    sandbox.relay.freeze()
    (sandbox.root / "log").rename(sandbox.root / "log.1")
    (sandbox.root / "draft").rename(sandbox.root / "log")
    fd = os.open(at / "log", os.O_WRONLY | flags)
    os.write(fd, b"ou")
    sandbox.relay.thaw()
    os.fsync(fd)
    sandbox.relay.cut()
    os.write(fd, b"rs")
    assert os.fstat(fd).st_size == len(result)
    os.close(fd)
    at.sync()
    assert contents(at.path) == contents(sandbox.root) == {"log": result, "log.1": b"old"}


def add_dead_mount(rig, folder):
    folder.mkdir(parents=True, exist_ok=True)
    other = ssh(rig)
    other.server.install_agent()
    os.kill(Mount(rig, other, at=folder).status()["pid"], signal.SIGKILL)
    wait_until(lambda: outcome(os.stat, folder) == "ENOTCONN")


def test_an_entry_that_cannot_be_examined_spoils_only_itself(rig, served):
    at, behind = served({"folder/file": "ok"})
    (behind / "folder/dead").mkdir()
    at.sync()  # a scan of the mount while it lives would leave its attributes in the kernel's cache
    add_dead_mount(rig, behind / "folder/dead")
    at.sync(check=False)
    assert sorted(os.listdir(at / "folder")) == ["dead", "file"]
    assert (at / "folder/file").read_text() == "ok"
    (at / "folder/new").write_text("new")
    assert outcome(os.stat, at / "folder/dead") == "ENOTCONN"
    rig.run("umount", "-l", behind / "folder/dead")
    wait_until(lambda: outcome(os.listdir, at / "folder/dead") == [])


def test_a_seed_names_such_an_entry_and_goes_on_once_it_is_ignored(rig, mount, sandbox):
    workspace = populate(rig.folder("workspace"), {"file": "ok"})
    add_dead_mount(rig, workspace / "dead")
    with pytest.raises(RuntimeError, match=r"cannot read dead: .*\.hermitignore"):
        mount(workspace=workspace)
    (workspace / ".hermitignore").write_text("/dead\n")
    assert (mount(workspace=workspace) / "file").read_text() == "ok"
