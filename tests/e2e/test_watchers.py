"""inotify on the mountpoint hears of the changes behind it."""

import os
import signal
import stat

import pytest

from rig import SshServer, alive, contents, populate, wait_until
from rig.inotify import Inotify

pytestmark = pytest.mark.backends("ssh")

NAMES = "create delete moved_from moved_to"


@pytest.fixture
def site(mount, mirror, sandbox, mode):
    """Mounts `files`, and returns the mount and the folder behind it."""

    def mounted(files, *options):
        if mode == "mirror":
            at = mirror(files, *options)
            return at, at.workspace
        populate(sandbox.root, files)
        return mount(*options), sandbox.root

    return mounted


def helpers(rig):
    return [pid for pid, argv in rig.processes().items() if "--replay-helper" in argv]


@pytest.mark.concurrent
def test_each_change_is_heard_as_on_a_disk(rig, site):
    files = {"a/f": "1", "a/g": "2", "a/sub/x": "3", "a/gone/y": "4", "b/h": "5"}
    (at, behind), disk = site(files), populate(rig.folder("disk"), files)
    watched = ["a", "a/sub", "a/gone", "b"]
    with Inotify(at.path, watched) as mounted, Inotify(disk, watched) as local:
        for script in [
            "echo new > a/new",
            "echo more >> a/f",
            "chmod 600 a/f",
            "mv a/f a/renamed",
            "mv a/renamed b/h",
            "rm a/g",
            "ln -s new a/link; mkdir a/folder",
            "rmdir a/folder",
            "mv a/sub a/moved; echo more >> a/moved/x",
            "rm a/moved/x",
            "rm -r a/gone",
        ]:
            for root in (disk, behind):
                rig.run("sh", "-ec", script, cwd=root)
            expected = local.take()
            assert mounted.until(expected[-1]) == expected, script
    assert contents(at.path) == contents(behind) == contents(disk)


def test_commands_are_heard_and_the_mounts_own_changes_only_once(rig, site):
    at, behind = site({"f": "1"})
    with Inotify(at.path, ["."]) as watcher:
        at.shell("echo new > new")
        assert watcher.until("close_write new") == ["create new", "modify new", "close_write new"]
        at.shell("sed -i s/1/2/ f")
        assert "moved_to f" in watcher.until("moved_to f")
        at.shell("mkdir settled")
        watcher.until("create settled")

        with Inotify(disk := populate(rig.folder("disk"), {"f": ""}), ["."]) as local:
            for root in (disk, at.path):
                rig.run("sh", "-ec", "echo 1 > own; echo 2 >> own; chmod 600 own; mv own f; mkdir d; rmdir d", cwd=root)
            at.shell("mkdir end")
            assert watcher.until("create end") == [*local.take(), "create end"]
    assert contents(behind) == contents(at.sandbox.root) == {"f": b"1\n2\n", "new": b"new\n"}


def test_a_watch_on_a_file_hears_its_edit_and_its_end(site):
    at, behind = site({"d/edited": "1", "d/replaced": "2", "d/removed": "3"})
    with Inotify(at.path, ["d/edited", "d/replaced", "d/removed"], "modify delete_self") as watcher:
        with open(behind / "d/edited", "a") as file:
            file.write("longer")
        watcher.until("modify d/edited")
        assert (at / "d/edited").read_text() == "1longer"
        at.shell("sed -i s/2/new/ d/replaced")
        watcher.until("delete_self d/replaced")
        assert (at / "d/replaced").read_text() == "new"
        at.shell("rm d/removed")
        watcher.until("delete_self d/removed")


def test_a_folder_that_was_never_listed_is_heard_also_after_a_reconnect(mount, sandbox):
    at = mount()
    os.listdir(at.path)
    at.shell("mkdir new; touch new/old")
    with Inotify(at.path, ["new"], NAMES) as watcher:
        at.shell("mv new/old new/renamed")
        assert watcher.until("moved_to new/renamed") == ["moved_from new/old", "moved_to new/renamed"]
        os.listdir(at / "new")
        sandbox.relay.freeze()
        (sandbox.root / "new/renamed").rename(sandbox.root / "new/meanwhile")
        sandbox.relay.cut()
        sandbox.relay.thaw()
        assert watcher.until("moved_to new/meanwhile") == ["moved_from new/renamed", "moved_to new/meanwhile"]


def test_with_no_watcher_nothing_is_replayed_and_on_a_read_only_mount_that_is_said(rig, site):
    at, behind = site({"f": "1"}, "--read-only")
    at.shell("touch a; rm a")
    assert not helpers(rig)
    with Inotify(at.path, ["."]):
        (behind / "new").touch()
        wait_until(lambda: "read-only" in at.status()["watch_problem"])


@pytest.mark.concurrent
def test_replays_never_touch_what_other_programs_do_with_the_same_names(rig, site):
    at, behind = site({"d/keep": "kept"})
    before = (behind / "d/keep").stat()
    with Inotify(at.path, ["d", "d/keep"]) as watcher:
        for i in range(100):
            for name in ("x", "y"):
                (behind / "d" / name).write_text("theirs")
            (behind / "d/x").rename(behind / "d/y")
            (behind / "d/y").unlink()
            os.close(os.open(behind / "d/keep", os.O_WRONLY))
            (at / "d/mine").write_text(str(i))
            (at / "d/mine").rename(at / "d/x")
            assert (at / "d/x").read_text() == (behind / "d/x").read_text() == str(i)
            assert stat.S_IMODE((at / "d/x").stat().st_mode) != 0o700
        (behind / "d/end").mkdir()
        watcher.until("create d/end")
    assert contents(at.path) == contents(behind) == {"d/keep": b"kept", "d/x": b"99"}
    assert (behind / "d/keep").stat().st_ctime_ns == before.st_ctime_ns


@pytest.mark.parametrize("end", ["unmount", "kill"])
def test_a_mount_can_end_in_a_flood_of_events(rig, site, end):
    at, behind = site({"d/f": ""})
    daemon = at.status()["pid"]
    with Inotify(at.path, ["d"], NAMES) as watcher:
        flood = rig.start("sh", "-c", "while :; do touch a b c; rm a b c; done", cwd=behind / "d")
        watcher.until("delete d/c")
        ending = [daemon, *helpers(rig)]
        if end == "kill":
            os.kill(daemon, signal.SIGKILL)
        else:
            at.unmount(check=False)
        flood.kill()
        flood.wait()
        assert len(ending) == 2
        wait_until(lambda: not any(map(alive, ending)))
    assert (behind / "d/f").exists()


@pytest.mark.parametrize("mode", ["remote"])
def test_a_flood_is_cut_short_and_costs_no_other_folder_its_events(site):
    at, _ = site({"flooded/f": "", "quiet/f": ""})
    with Inotify(at.path, ["flooded", "quiet"], "create attrib") as watcher:
        (at.sandbox.root / "flooded/first").mkdir()
        watcher.until("create flooded/first")
        os.kill(helper := helpers(at.rig)[0], signal.SIGSTOP)
        at.shell("cd flooded; seq 3500 | xargs touch; mkdir ../quiet/new")
        os.kill(helper, signal.SIGCONT)
        events = watcher.until("attrib flooded")
    assert "create quiet/new" in events
    assert "create flooded/3500" not in events


def test_a_sandbox_without_inotify_is_polled_for_a_watcher(rig, mount, sandbox):
    populate(sandbox.root, {"d/f": "1"})
    limited = 'echo 0 > /proc/sys/user/max_inotify_watches && eval "$SSH_ORIGINAL_COMMAND"'
    sandbox.server = SshServer(rig, settings=f"ForceCommand unshare -Ur sh -c '{limited}'")
    sandbox.options = ["-F", str(sandbox.server.config)]
    at = mount()
    with Inotify(at.path, ["d/f"], "modify") as watcher:
        (sandbox.root / "d/f").write_text("longer")
        watcher.until("modify d/f")
