"""A sandbox's life on every backend: the registry, and list, explain, recreate and prune."""

import itertools
import json
import os
import pty
import sqlite3
import subprocess
import time

import pytest

from rig import CommandFailed, Mount, contents, is_mounted, populate, wait_until
from rig.sandboxes import local

rented = pytest.mark.backends("openshell", "crabbox")


def report(rig, *argv, **options):
    return json.loads(rig.hermitfs(*argv, "--json", **options).stdout)


def sources(rig):
    return [entry["source"] for entry in report(rig, "list")["sandboxes"]]


def unpack_saved_work(rig):
    (saved,), folder = report(rig, "list")["saved_work"], rig.folder()
    rig.run("tar", "-xf", saved["path"], "-C", folder)
    return {name.rpartition("/")[2]: data for name, data in contents(folder).items()}


def test_recreate_saves_the_work_and_the_next_mount_starts_afresh(rig, sandbox, mount):
    workspace = populate(rig.folder(), {"same": "seed", "edited": "seed"})
    at = mount(workspace=workspace)
    at.shell("echo work >edited; mkdir closed; echo work >closed/new; chmod 500 closed")
    (entry,) = report(rig, "list")["sandboxes"]
    assert (entry["source"], entry["state"], entry["mounted"]) == (sandbox.source, "ready", [str(at.path)])
    with pytest.raises(CommandFailed, match="unmount it first"):
        rig.hermitfs("recreate", sandbox.source, "--force")
    at.unmount()

    rig.hermitfs("recreate", sandbox.source)
    assert (sources(rig), sandbox.root.exists()) == ([], False)
    saved = unpack_saved_work(rig)
    assert (saved["edited"], saved["new"], "same" in saved) == (b"work\n", b"work\n", False)
    assert ".tar.zst" in rig.hermitfs("list").stdout
    assert contents(mount(workspace=workspace).path) == contents(workspace)


@pytest.mark.backends("local", "ssh")
@pytest.mark.parametrize("whole_folder", [False, True])
def test_seeded_files_that_the_host_no_longer_has_are_saved(rig, sandbox, mount, whole_folder):
    workspace = populate(rig.folder(), dict.fromkeys(["same", "edited", "folder/removed"], "seed"))
    mount(workspace=workspace).unmount()
    (workspace / "edited").write_text("edit")
    rig.run("rm", "-r", workspace if whole_folder else workspace / "folder")
    rig.hermitfs("recreate", sandbox.source)
    saved = unpack_saved_work(rig)
    assert (saved["edited"], saved["removed"], "same" in saved) == (b"seed", b"seed", whole_folder)


@pytest.mark.backends("ssh", "openshell", "crabbox")
def test_nothing_is_removed_if_saving_fails(rig, sandbox, mount):
    at = mount(workspace=rig.folder())
    (at / "work").write_text("text")
    at.unmount()
    sandbox.relay.refuse()
    with pytest.raises(CommandFailed, match="could not be saved.*--discard"):
        rig.hermitfs("recreate", sandbox.source)
    sandbox.relay.thaw()
    at = mount()
    assert (at / "work").read_text() == "text"
    at.unmount()
    assert report(rig, "recreate", sandbox.source, "--discard")["sandboxes"][0]["saved_work"] is None
    assert not sandbox.root.exists()


@pytest.mark.backends("ssh")
@pytest.mark.parametrize("files", [{}, {"theirs": b"text"}])
def test_a_folder_that_the_host_had_is_never_removed(rig, sandbox, mount, files):
    populate(sandbox.root, files)
    mount(workspace=populate(rig.folder(), {"ours": "text"})).unmount()
    assert report(rig, "recreate", "--all", "--discard")["sandboxes"][0]["outcome"] == "forgotten"
    assert contents(sandbox.root) == (files or {"ours": b"text"})


@pytest.mark.backends("ssh")
@pytest.mark.parametrize("remounted", [False, True])
def test_nor_is_one_that_took_the_place_of_ours(rig, sandbox, mount, remounted):
    mount(workspace=rig.folder()).unmount()
    sandbox.root.rename(sandbox.root.with_name("moved"))
    populate(sandbox.root, {"theirs": "text"})
    if remounted:
        mount().unmount()
    rig.hermitfs("recreate", sandbox.source, "--discard")
    assert (sources(rig), contents(sandbox.root)) == ([], {"theirs": b"text"})


def test_the_agent_workspace_arrives_read_only_and_never_comes_back(rig, sandbox, mount, mode):
    agent, workspace = populate(rig.folder(), {"notes": "text"}), rig.folder()
    policy = populate(rig.folder(), {"policy": "read_write: [/agent]"}) / "policy"
    flags = ["--policy", policy] if sandbox.backend == "openshell" else []
    at = mount("--agent-workspace", agent, *flags, mode=mode, workspace=workspace)
    assert at.shell("cat ../agent/notes; stat -c %a ../agent/notes").stdout == "text444\n"
    at.shell("chmod u+w ../agent/notes; echo changed >../agent/notes")
    at.unmount()
    assert (contents(agent), contents(workspace)) == ({"notes": b"text"}, {})
    rig.hermitfs("recreate", sandbox.source)
    assert not sandbox.root.with_name("agent").exists()


@pytest.mark.backends("local")
def test_a_different_workspace_gets_a_notice_and_a_different_mode_a_refusal(rig, mount):
    first = populate(rig.folder(), {"first": ""})
    mount(workspace=first).unmount()
    assert mount(workspace=first).result.stderr.count("not copied") == 0
    at = mount(workspace=populate(rig.folder(), {"second": ""}))
    assert f"seeded from {first}" in at.result.stderr
    assert os.listdir(at.path) == ["first"]
    with pytest.raises(CommandFailed, match="its mode is remote, not mirror.*recreate is needed"):
        mount(mode="mirror", workspace=first)


@pytest.mark.backends("crabbox")
def test_a_change_of_backend_is_pointed_out(rig, sandbox, mount):
    namesake = local(rig)
    namesake.source = sandbox.source.replace("crabbox", "local")
    Mount(rig, namesake).unmount()
    assert f"recreate is needed: `hermitfs recreate {namesake.source}`" in mount().result.stderr


@rented
@pytest.mark.concurrent
def test_twenty_racing_first_mounts_make_one_machine(rig, sandbox):
    workspace, places = populate(rig.folder(), {"a": "text"}), [rig.folder("mnt") for _ in range(20)]
    options = [*sandbox.options, "--mode", "remote", "--workspace", workspace]
    racers = [rig.start(rig.binary, "mount", sandbox.source, at, *options) for at in places]
    assert [racer.wait() for racer in racers] == [0] * 20
    assert len(sandbox.provider.calls("warmup") + sandbox.provider.calls("create", "--name")) == 1
    assert [contents(at) for at in places] == [{"a": b"text"}] * 20


def killed_at_each_step(provider, run):
    """Yields after each run that the stand-in cut short with kill -9, a step later each time."""
    for step in itertools.count():
        provider.set(kill_at_step=step)
        done = run()
        with provider.change() as state:
            if state.pop("kill_at_step", None) is not None:
                assert done.returncode == 0, done.stderr
                assert step >= 4
                return
        yield


@rented
@pytest.mark.parametrize("then", ["mount", "recreate"])
def test_kill_9_while_provisioning_leaks_nothing(rig, sandbox, mount, then):
    at = rig.folder("mnt")
    for _ in killed_at_each_step(
        sandbox.provider, lambda: rig.hermitfs("mount", sandbox.source, at, *sandbox.options, check=False)
    ):
        assert not is_mounted(at)
        if then == "mount":
            mount().unmount()
            assert len(sandbox.provider.machines()) == 1
        rig.hermitfs("recreate", "--all", "--discard")
        assert sandbox.provider.machines() == sources(rig) == []


@rented
def test_kill_9_while_removing_leaks_and_loses_nothing(rig, sandbox, mount):
    def work_and_recreate():
        with sandbox.provider.change() as state:
            step = state.pop("kill_at_step")
        at = mount()
        (at / "work").write_text("text")
        at.unmount()
        for saved in report(rig, "list")["saved_work"]:
            os.unlink(saved["path"])
        sandbox.provider.set(kill_at_step=step)
        return rig.hermitfs("recreate", sandbox.source, check=False)

    for _ in killed_at_each_step(sandbox.provider, work_and_recreate):
        rig.hermitfs("recreate", "--all")
        assert sandbox.provider.machines() == sources(rig) == []
        assert unpack_saved_work(rig)["work"] == b"text"


@rented
def test_a_failed_creation_is_replayed(sandbox, mount):
    sandbox.provider.set(fail={"warmup": 1, "create": 1})
    with pytest.raises(CommandFailed):
        mount()
    machines = sandbox.provider.machines()
    mount()
    assert sandbox.provider.machines() == machines
    assert len(machines) == 1


@rented
def test_a_failed_cleanup_blocks_use_until_a_retry_succeeds(rig, sandbox, mount):
    mount().unmount()
    sandbox.provider.set(fail={"stop": 1, "delete": 1})
    with pytest.raises(CommandFailed, match="stays on record"):
        rig.hermitfs("recreate", sandbox.source)
    assert report(rig, "list")["sandboxes"][0]["state"] == "removing"
    with pytest.raises(CommandFailed, match="removal .* is unfinished"):
        mount()
    rig.hermitfs("prune")
    assert sandbox.provider.machines() == []
    mount()


def test_prune_takes_the_idle_and_the_old_but_never_a_mounted_one(rig):
    idle, old, fresh, mounted, crashed = (local(rig) for _ in range(5))
    Mount(rig, crashed, "--prune-age", "1ms")
    rig.kill_all()
    wait_until(lambda: not rig.processes())
    at = Mount(rig, idle, "--prune-idle", "1ms")
    (at / "work").write_text("text")
    at.unmount()
    Mount(rig, old, "--prune-age", "1ms", "--prune-idle", "0").unmount()
    Mount(rig, fresh).unmount()
    Mount(rig, mounted, "--prune-age", "1ms")
    time.sleep(1.1)  # the registry counts whole seconds

    assert {entry["source"] for entry in report(rig, "prune", "--dry-run")["sandboxes"]} == {idle.source, old.source}
    assert len(sources(rig)) == 5
    assert "unused for over 1ms" in rig.hermitfs("prune").stdout
    assert set(sources(rig)) == {fresh.source, mounted.source, crashed.source}
    assert unpack_saved_work(rig)["work"] == b"text"


@pytest.mark.backends("local")
@pytest.mark.parametrize(("answer", "left"), [(b"\n", 1), (b"y\n", 0)])
def test_recreate_asks_on_a_terminal(rig, sandbox, mount, answer, left):
    mount().unmount()
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    rig.start(rig.binary, "recreate", "--all", stdin=terminal, stderr=subprocess.DEVNULL).wait()
    os.close(keyboard)
    os.close(terminal)
    assert len(sources(rig)) == left


@pytest.mark.backends("openshell")
def test_explain_tells_where_each_setting_came_from(rig, sandbox, mount):
    mount("--from", "base:1").unmount()
    calls = len(sandbox.provider.calls())
    argv, env = ["explain", sandbox.source, "--timeout", "5m"], {"OPENSHELL_GATEWAY_ENDPOINT": "http://a.invalid"}
    settings = report(rig, *argv, env=env)["settings"]
    assert {name: settings[name] for name in ("from", "timeout", "gpu", "gateway-endpoint")} == {
        "from": {"value": "base:1", "origin": "the registry"},
        "timeout": {"value": "5m", "origin": "--timeout"},
        "gpu": {"value": False, "origin": "default"},
        "gateway-endpoint": {"value": "http://a.invalid", "origin": "$OPENSHELL_GATEWAY_ENDPOINT"},
    }
    assert "recreate is needed" in rig.hermitfs(*argv, "--from", "other").stdout
    assert len(sandbox.provider.calls()) == calls


def test_an_unknown_source_and_a_later_registry_are_refused(rig):
    with pytest.raises(CommandFailed, match="exited 1.*not on record"):
        rig.hermitfs("recreate", "local://nothing")
    with pytest.raises(CommandFailed, match="exited 2"):
        rig.hermitfs("recreate")
    with sqlite3.connect(rig.state / "registry.db") as registry:
        registry.execute("PRAGMA user_version = 99")
    with pytest.raises(CommandFailed, match="later hermitfs"):
        rig.hermitfs("list")
