"""command://NAME --via COMMAND, through real programs of this machine."""

import json
import shlex
from pathlib import Path

import pytest

from rig import CommandFailed, Mount, SshServer, contents, kill, populate, wait_until
from rig.commands import AWAIT_GO, start
from rig.registry import listed
from rig.sandboxes import Sandbox

SOURCE = "command://box"


def mount(rig, *flags, **options):
    """The sandbox's files are checked through the paths that each test chose."""
    return Mount(rig, Sandbox("command", SOURCE, [], Path(), ""), *flags, **options)


def bubblewrap(disk):
    """A sandbox whose /tmp and home are `disk`."""
    system = " ".join(f"--ro-bind-try {folder} {folder}" for folder in ("/usr", "/bin", "/lib", "/lib64"))
    return f"bwrap --unshare-all {system} --dev /dev --proc /proc --bind '{disk}' /tmp --setenv HOME /tmp"


def report(rig, *argv):
    return json.loads(rig.hermitfs(*argv, "--json", check=False).stdout)


def test_a_command_outlives_its_agent_and_a_job_its_mount(rig):
    disk = rig.folder("disk")
    at = mount(rig, "--via", f"env HOME={disk}", workspace=rig.folder())
    job = rig.hermitfs("exec", at.path, "--detach", "--", "sh", "-c", f"{AWAIT_GO}; rm go; exit 3").stdout.strip()
    client = start(at, "echo; until [ -e on ]; do sleep 0.02; done; exit 4")
    kill(rig.agents())
    (disk / "hermitfs/box/on").touch()
    assert client.wait(20) == 4
    at.unmount()
    at = mount(rig)
    (at / "go").touch()
    assert rig.hermitfs("attach", at.path, job, check=False).returncode == 3


def test_an_agent_s_death_is_noticed_while_bubblewrap_holds_its_streams(rig):
    disk = rig.folder("disk")
    at = mount(rig, "--via", bubblewrap(disk), workspace=rig.folder())
    client = start(at, f"echo; {AWAIT_GO}; exit 4")
    kill(rig.agents())
    (disk / "hermitfs/box/go").touch()
    assert (client.wait(20), "did not answer" in rig.logs()) == (4, False)


def test_a_whole_life_in_bubblewrap_removes_nothing(rig, mode):
    disk, workspace = rig.folder("a disk"), populate(rig.folder(), {"seeded": "text"})
    via = bubblewrap(disk)
    at = mount(rig, "--via", via, "--prune-idle", "1ms", mode=mode, workspace=workspace)
    (at / "up").write_text("up")
    assert at.shell("cat seeded up >down; pwd").stdout == "/tmp/hermitfs/box\n"
    files = {"seeded": b"text", "up": b"up", "down": b"textup"}
    assert contents(at.path) == files
    at.unmount()

    at = mount(rig, mode=mode, workspace=workspace if mode == "mirror" else None)
    assert (contents(at.path), at.status()["backend"]) == (files, "command")
    at.unmount()
    assert report(rig, "explain", SOURCE)["settings"]["via"] == {"value": via, "origin": "the registry"}
    assert report(rig, "doctor", SOURCE)["checks"][-1]["detail"] == "the agent runs there, and hermitfs/box exists"
    assert [(entry["source"], entry["made_by_hermitfs"]) for entry in listed(rig)] == [(SOURCE, False)]
    if mode == "mirror":
        removal = report(rig, "recreate", SOURCE)
    else:
        wait_until(lambda: report(rig, "prune", "--dry-run")["sandboxes"])
        removal = report(rig, "prune")
    assert (removal["sandboxes"][0]["outcome"], listed(rig)) == ("forgotten", [])
    assert contents(disk / "hermitfs/box") == files


def test_it_reconnects_over_ssh_and_refuses_a_terminal(rig, mode):
    server, root = SshServer(rig), rig.folder("remote")
    with pytest.raises(CommandFailed, match="is on a terminal; leave out"):
        mount(rig, "--via", f"ssh -tt -F {server.config} box")
    at = mount(rig, "--via", f"ssh -F {server.config} box bash --norc", "--remote-dir", root, mode=mode)
    server.relay.cut()
    wait_until(lambda: at.link()["connections"] == 2)
    (at / "file").write_text("text")
    assert (at.shell("cat file").stdout, contents(root)) == ("text", {"file": b"text"})


def test_via_is_split_as_by_a_shell_and_never_expanded(rig):
    """The program is named by a relative path, and the second mount starts in another folder."""
    (rig.home / "my env").symlink_to("/usr/bin/env")
    via = r"""./my\ env  A='$HOME  \' B="\"\$\\\n'" C=~/*;$(id)|`id`""" + " D=a\\\nb E=''"
    mount(rig, "--via", via, "--remote-dir", rig.folder()).unmount()
    rig.hermitfs("mount", SOURCE, at := rig.folder("mnt"), cwd="/")
    printed = rig.hermitfs("exec", at, "--", "printenv", *"ABCDE").stdout
    assert printed.splitlines() == ["$HOME  \\", "\"$\\\\n'", "~/*;$(id)|`id`", "ab", ""]


@pytest.mark.parametrize(
    ("via", "message"),
    [
        (None, "exited 1.*needs --via"),
        (" ", "exited 2.*names no program"),
        ("env 'A=b", "exited 2.*quote that is not closed"),
        ("no-such-program -i", "exited 1.*cannot find the program no-such-program"),
        ("env no-such-container", "exited 1.*ended before a shell answered.*no-such-container"),
        (shlex.join(["sh", "-c", 'exec "$0" </dev/null']), "exited 1.*pass its stdin on.*-i"),
    ],
)
def test_a_bad_via_is_explained_and_leaves_no_record(rig, via, message):
    with pytest.raises(CommandFailed, match=message):
        mount(rig, *["--via", via] * bool(via))
    assert listed(rig) == []


def test_only_a_via_that_works_replaces_the_remembered_one(rig):
    mount(rig, "--via", "env WHICH=first", "--remote-dir", rig.folder()).unmount()
    with pytest.raises(CommandFailed):
        mount(rig, "--via", "false")
    assert mount(rig).exec("printenv", "WHICH").stdout == "first\n"
    mount(rig, "--via", "env WHICH=second")
    assert mount(rig).exec("printenv", "WHICH").stdout == "second\n"


def test_a_mirror_that_is_pointed_at_an_empty_sandbox_fills_it_and_loses_nothing(rig):
    workspace, disk = populate(rig.folder(), {"file": "text"}), rig.folder()
    flags = {"mode": "mirror", "workspace": workspace}
    mount(rig, "--via", bubblewrap(rig.folder()), **flags).unmount()
    mount(rig, "--via", bubblewrap(disk), **flags).unmount()
    assert contents(workspace) == contents(disk / "hermitfs/box") == {"file": b"text"}


def test_the_agent_workspace_goes_beside_a_folder_that_the_mount_made(rig, mode):
    agent = populate(rig.folder(), {"notes": "text"})
    at = mount(rig, "--via", bubblewrap(rig.folder()), "--agent-workspace", agent, mode=mode, workspace=rig.folder())
    assert at.shell("cat ../box.agent/notes").stdout == "text"


@pytest.mark.plain_build
def test_a_live_trial_removes_its_own_folder(rig):
    disk = rig.folder()
    trial = report(rig, "doctor", SOURCE, "--via", bubblewrap(disk), "--live", "--force")
    assert (trial["ok"], trial["checks"][-1]["name"]) == (True, "removal"), trial
    assert ([path.name for path in disk.iterdir()], listed(rig)) == ([".cache"], [])
