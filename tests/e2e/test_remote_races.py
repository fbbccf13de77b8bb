"""Remote mode while the sandbox works on the same files."""

import concurrent.futures
import contextlib
import os
import sys
import time

import pytest

from rig import Mount, Sandbox, SshServer, contents, populate, wait_until

pytestmark = pytest.mark.backends("ssh")

# Each version is one line, many times over, so that a mix of two shows.
REPLACER = """
import itertools, os, sys, time
for version in itertools.count():
    with open("draft", "wb") as draft:
        draft.write(b"%09d\\n" % version * (int(sys.argv[1]) + version % 7))
    os.rename("draft", "hot")
    time.sleep(0.002)
"""


@contextlib.contextmanager
def replacing(rig, folder, lines):
    with rig.start(sys.executable, "-c", REPLACER, lines, cwd=folder) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.mark.concurrent
@pytest.mark.link(rtt_ms=10)
@pytest.mark.parametrize("lines", [10, 30_000])
def test_a_file_that_is_replaced_in_a_loop_always_reads_whole(rig, mount, sandbox, lines):
    at = mount()

    def read_often(_):
        for _ in range(15):
            assert (at / "hot").stat().st_size >= 10 * lines
            with open(at / "hot", "rb") as file:
                size, data = os.fstat(file.fileno()).st_size, file.read()
            assert data == data[:10] * (lines + int(data[:10]) % 7)
            assert size == len(data)

    with replacing(rig, sandbox.root, lines), concurrent.futures.ThreadPoolExecutor() as pool:
        wait_until((at / "hot").exists)
        list(pool.map(read_often, range(3)))
    at.exec("true")
    assert (at / "hot").read_bytes() == (sandbox.root / "hot").read_bytes()


def test_a_fresh_large_file_that_is_replaced_as_it_is_opened_reads_whole(mount, sandbox):
    at = mount()
    at.shell("head -c 1000000 /dev/zero > hot; echo new > draft")
    with open(at / "hot", "rb", buffering=0) as file:
        file.read(1)
    at.exec("true")
    sandbox.relay.freeze()
    requests = at.link()["requests"]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        reading = pool.submit((at / "hot").read_bytes)
        wait_until(lambda: at.link()["requests"] > requests)
        (sandbox.root / "draft").rename(sandbox.root / "hot")
        sandbox.relay.thaw()
        assert reading.result() == b"new\n"


def test_a_small_open_file_outlives_its_move_and_removal_in_the_sandbox(mount, sandbox):
    populate(sandbox.root, {"before": "-", "notes": "first"})
    at = mount()
    (at / "before").read_text()
    (at / "notes").read_text()
    with open(at / "notes") as file:
        at.shell("mv notes notes~; echo second > notes")
        at.shell("rm notes~")
        assert file.read() == "first"


def test_a_file_that_shrinks_during_a_read_shows_no_zeros(mount, sandbox):
    populate(sandbox.root, {f"file{i}": b"x" * 600_000 for i in range(5)})
    at = mount()
    for i in range(5):
        with open(at / f"file{i}", "rb", buffering=0) as file, concurrent.futures.ThreadPoolExecutor() as pool:
            sandbox.relay.freeze()
            reading = pool.submit(os.pread, file.fileno(), 10, 500_000)
            time.sleep(0.2)
            os.truncate(sandbox.root / f"file{i}", 0)
            time.sleep(0.05)
            sandbox.relay.thaw()
            assert reading.result() == b""


def test_a_folder_that_was_never_listed_shows_its_true_times(mount, sandbox):
    # More than one request lists ahead, so that the last ones stay unlisted.
    populate(sandbox.root, {f"{folder}/{file}": "" for folder in "ab" for file in range(2100)})
    populate(sandbox.root, {"a/deep/file": ""})
    at = mount()
    at.shell("mkdir new")
    for script in ["mkdir new/inner a/deep/inner", "mv new/inner new/moved; rm a/deep/file"]:
        for name in ["new", "a/deep"]:
            (at / name).stat()
        time.sleep(0.02)
        at.shell(script)
        for name in ["new", "a/deep"]:
            shown, true = (at / name).stat(), (sandbox.root / name).stat()
            assert (shown.st_mtime_ns, shown.st_nlink) == (true.st_mtime_ns, true.st_nlink), (script, name)


@pytest.mark.skipif(os.geteuid() != 0, reason="the host's kernel refuses anyone else itself")
def test_root_learns_at_open_what_the_sandbox_refuses(rig):
    """A shell would not look at the error from close."""
    plain = 'setpriv --bounding-set=-dac_override sh -c "$SSH_ORIGINAL_COMMAND"'
    server = SshServer(rig, rtt_ms=50, settings=f"ForceCommand {plain}")
    root = populate(rig.folder("remote"), {"closed/file": "kept"})
    (root / "closed/file").chmod(0o444)
    (root / "closed").chmod(0o555)
    at = Mount(rig, Sandbox("ssh", f"box:{root}", ["-F", str(server.config)], root, str(root)))
    for name in ["closed/file", "closed/new"]:
        with pytest.raises(PermissionError):
            os.open(at / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    assert (at / "closed/file").read_text() == "kept"


ON_IMAGE_FILES = """
cd "$0"
cat appended chmodded moved linked held folder/inner
exec 3< held
echo more >> appended; echo more >> held
chmod 600 chmodded; touch -d 2001-01-01 chmodded
mv moved folder/moved; ln linked twin; echo more >> twin
mv folder renamed; sed -i s/inner/edited/ renamed/inner
(cd other; echo new > new; ls; pwd -P | wc -l)
cat appended chmodded renamed/moved linked renamed/inner held
stat -c '%n %a %h %s' appended chmodded linked twin
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="it mounts an overlay")
def test_files_that_an_overlay_copies_up(rig, mount, sandbox):
    names = ["appended", "chmodded", "moved", "linked", "held", "folder/inner", "other/file"]
    lower, plain = (populate(rig.folder(), {name: f"{name}\n" for name in names}) for _ in range(2))
    sandbox.root.mkdir()
    layers = f"lowerdir={lower},upperdir={rig.folder()},workdir={rig.folder()}"
    rig.run("mount", "-t", "overlay", "-o", layers, "overlay", sandbox.root)
    at = mount()
    assert rig.run("sh", "-ec", ON_IMAGE_FILES, at.path).stdout == rig.run("sh", "-ec", ON_IMAGE_FILES, plain).stdout
    assert contents(at.path) == contents(sandbox.root) == contents(plain)
