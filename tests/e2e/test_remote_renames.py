"""Remote mode when a folder is renamed, through the mount or in the sandbox."""

import concurrent.futures
import os
import subprocess

import pytest

from rig import SshServer, contents, populate, wait_until
from rig.syscalls import RENAME_EXCHANGE, outcome, rename

pytestmark = pytest.mark.backends("ssh")
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def test_a_cached_read_does_not_wait_for_another_folders_rename(mount, sandbox):
    populate(sandbox.root, {"one/folder/file": "", "other/file": "cached"})
    at = mount()
    contents(at.path)
    sandbox.relay.freeze()
    requests = at.link()["requests"]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        renaming = pool.submit(os.rename, at / "one/folder", at / "one/renamed")
        wait_until(lambda: at.link()["requests"] > requests)
        try:
            assert pool.submit((at / "other/file").read_text).result(timeout=5) == "cached"
            assert not renaming.done()
        finally:
            sandbox.relay.thaw()
        renaming.result()


@pytest.mark.parametrize("target", ["renamed", "other/moved"])
@pytest.mark.parametrize("mover", ["host", "sandbox"])
def test_a_renamed_folder_stays_cached_and_watched(mount, sandbox, mover, target):
    files = {f"sub{i % 5}/deep/file{i}": b"text" for i in range(20)}
    populate(sandbox.root / "folder", files)
    (sandbox.root / "other").mkdir()
    at = mount()
    contents(at.path)
    if mover == "host":
        (at / "folder").rename(at / target)
    else:
        at.exec("mv", "folder", target)
    before = at.link()["round_trips"]
    assert contents(at / target) == files
    assert not (at / "folder").exists()
    assert at.link()["round_trips"] == before

    at.shell(f"cd {target}; printf new > sub0/deep/file0; printf new > sub1/added")
    assert contents(at / target) == files | {"sub0/deep/file0": b"new", "sub1/added": b"new"}


def test_changes_around_a_rename_all_show(mount, sandbox):
    populate(sandbox.root, {"a/sub/file": "a", "x/sub/file": "x"})
    at = mount()
    for script in [
        "echo 1 > a/sub/before; mv a b; echo 2 > b/sub/after",
        "rm b/sub/before; mv b c; mv c a; mkdir b; echo 3 > b/new",
        "mv a t; mv x a; mv t x; echo 4 >> a/sub/file",
        "mv a/sub x/inner; mv x y; echo 5 > y/inner/file",
        "mkdir n; mv y n/y; echo 6 > n/y/sub/file",
    ]:
        contents(at.path)
        at.shell(script)
        assert contents(at.path) == contents(sandbox.root), script
    for side in at.path, sandbox.root:
        rename(side / "b", side / "n", RENAME_EXCHANGE)
        at.shell("echo more >> b/log; echo else >> n/log")
        assert contents(at.path) == contents(sandbox.root)


@pytest.mark.parametrize("renamed", ["top", "top/work"])
@pytest.mark.parametrize("first", ["cat file", "ls", "echo new > made", "cat link"])
def test_a_process_goes_on_in_a_folder_that_the_sandbox_renames(rig, mount, sandbox, renamed, first):
    populate(sandbox.root, {"top/work/file": "text\n", "common": "common\n"})
    (sandbox.root / "top/work/link").symlink_to("../../common")
    at = mount()
    script = f"cat file; read -r _; {first} > /dev/null; cat file link; echo new > made; ls"
    worker = rig.start("sh", "-ec", script, cwd=at / "top/work", **PIPES)
    assert worker.stdout.readline() == "text\n"
    at.shell(f"mv {renamed} {renamed}2; mkdir -p top/work")
    assert worker.communicate("\n")[0].split() == ["text", "common", "file", "link", "made"]
    assert os.listdir(at / "top/work") == []
    assert contents(at.path) == contents(sandbox.root)


def test_it_learns_its_new_path_once_that_is_looked_up(rig, mount, sandbox):
    populate(sandbox.root, {"top/work/file": "text\n"})
    at = mount()
    worker = rig.start("sh", "-ec", "cat file; read -r _; env pwd -P; cat file", cwd=at / "top/work", **PIPES)
    assert worker.stdout.readline() == "text\n"
    at.exec("mv", "top", "renamed")
    assert os.listdir(at / "renamed/work") == ["file"]
    assert worker.communicate("\n")[0] == f"{at.path}/renamed/work\ntext\n"


def test_an_open_folder_follows_its_rename_and_no_new_folder(mount, sandbox):
    populate(sandbox.root, {"kept/file": "", "removed/file": ""})
    at = mount()
    kept, removed = (os.open(at / name, os.O_RDONLY) for name in ["kept", "removed"])
    at.shell("mv kept renamed; rm -r removed; mkdir new; touch new/file")
    seen = [os.listdir(kept), os.listdir(removed), outcome(lambda: os.stat("file", dir_fd=removed))]
    os.close(kept)
    os.close(removed)
    assert seen == [["file"], [], "ENOENT"]


@pytest.mark.parametrize("watches", [0, 1000])
def test_a_folder_is_followed_through_many_renames_and_its_old_names_are_gone(rig, mount, sandbox, watches):
    limited = f'echo {watches} > /proc/sys/user/max_inotify_watches && eval "$SSH_ORIGINAL_COMMAND"'
    sandbox.server = SshServer(rig, settings=f"ForceCommand unshare -Ur sh -c '{limited}'")
    sandbox.options = ["-F", str(sandbox.server.config)]
    populate(sandbox.root, {"top0/work/file": "text"})
    at = mount()
    work = os.open(at / "top0/work", os.O_PATH)
    try:
        for turn in range(6):
            at.exec("mv", f"top{turn}", f"top{turn + 1}")
            if turn % 2:
                assert not (at / f"top{turn}/work/file").exists()
            os.mkdir(f"made{turn}", dir_fd=work)
            assert (sandbox.root / f"top{turn + 1}/work/made{turn}").is_dir()
    finally:
        os.close(work)
