"""`doctor`: what it finds on this machine and in a sandbox, and its trial of a throwaway one."""

import json
import os
import pty
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from rig import contents, populate, wait_until
from rig.history import history_file, spoil_chunks

STEPS = ["mount", "files", "bulk", "exec", "signals", "terminal", "reconnect", "unmount", "removal"]


def doctor(rig, *argv, **options):
    """Each check's verdict and detail, by its name."""
    done = rig.hermitfs("doctor", *argv, "--json", check=False, **options)
    return checks_in(done.stdout, done.returncode)


def checks_in(output, status):
    report = json.loads(output)
    assert status == (0 if report["ok"] else 1)
    return {check["name"]: (check["verdict"], check["detail"]) for check in report["checks"]}


def failures(checks):
    return {name: detail for name, (verdict, detail) in checks.items() if verdict == "failed"}


def test_doctor_passes_and_allocates_nothing(rig, sandbox):
    assert failures(doctor(rig, sandbox.source, *sandbox.options, "--workspace", rig.folder())) == {}
    assert (json.loads(rig.hermitfs("list", "--json").stdout)["sandboxes"], sandbox.root.exists()) == ([], False)
    assert not sandbox.provider or sandbox.provider.machines() == []


@pytest.mark.backends("ssh", "openshell", "crabbox")
def test_doctor_finds_an_outage(rig, sandbox, mount):
    mount(workspace=rig.folder()).unmount()
    sandbox.provider.set(outage="transport") if sandbox.provider else sandbox.relay.refuse()
    done = rig.hermitfs("doctor", sandbox.source, *sandbox.options, check=False)
    assert (done.returncode, done.stdout.count("FAILED")) == (1, 1)


def test_doctor_without_a_source_does_not_mind_a_missing_provider(rig):
    checks = doctor(rig)
    assert (failures(checks), checks["fuse"][0], checks["local"][0], checks["ssh"][0]) == ({}, "ok", "ok", "ok")


@pytest.mark.backends("ssh")
def test_a_missing_remote_folder_is_noticed(rig, sandbox, mount):
    def failed():
        return failures(doctor(rig, sandbox.source, *sandbox.options))

    assert f"has no folder {sandbox.root}; check the path, or give --workspace" in failed()["sandbox"]
    mount().unmount()
    assert failed() == {}
    sandbox.root.rmdir()
    assert "has no folder" in failed()["sandbox"]


@pytest.mark.backends("openshell")
def test_so_is_one_in_a_sandbox_that_someone_else_made(rig, sandbox, mount):
    theirs = [sandbox.source, *sandbox.options, "--attach-only"]
    assert "sandbox" in failures(doctor(rig, *theirs))
    mount().unmount()
    elsewhere = {"XDG_STATE_HOME": str(rig.folder())}
    assert failures(doctor(rig, *theirs, env=elsewhere)) == {}
    failed = failures(doctor(rig, *theirs, "--remote-dir", "/sandbox/typo", env=elsewhere))
    assert "has no folder /sandbox/typo" in failed["sandbox"]


@pytest.mark.backends("local")
@pytest.mark.parametrize("start", [0, 1], ids=["header", "pages"])
@pytest.mark.parametrize(("check", "name"), [("state", "registry"), ("baseline", "baseline"), ("cache", "content")])
def test_a_damaged_database_is_found_and_left_as_it_is(rig, sandbox, mount, check, name, start):
    workspace = populate(rig.folder(), {"file": os.urandom(300_000)})
    at = mount(mode="remote" if check == "cache" else "mirror", workspace=workspace)
    time.sleep(0.1)  # what has only just changed is not cached
    assert contents(at.path) == contents(workspace)
    wait_until(lambda: list(rig.root.glob(f"*/hermitfs/**/{name}.db")))
    assert failures(doctor(rig)) == {}
    at.unmount()
    (path,) = rig.root.glob(f"*/hermitfs/**/{name}.db")
    page = int(rig.run("sqlite3", path, "PRAGMA wal_checkpoint(TRUNCATE); PRAGMA page_size").stdout.split()[-1])
    damaged = path.read_bytes()[: start * page].ljust(path.stat().st_size, b"\xaa")
    path.write_bytes(damaged)

    for argv in [], [sandbox.source]:
        ((failed, detail),) = failures(doctor(rig, *argv)).items()
        assert failed == check and f"{path} is damaged; the next mount sets it aside" in detail
    assert path.read_bytes() == damaged


@pytest.mark.backends("local")
@pytest.mark.parametrize("damage", ["zeroed", "cut", "content"])
def test_so_is_a_damaged_history(rig, mirror, damage):
    at = mirror({"file": "old"})
    at.shell("echo new > file")
    assert failures(doctor(rig)) == {}
    at.unmount()
    path = history_file(rig)
    if damage == "content":
        spoil_chunks(rig)
    else:
        path.write_bytes(bytes(path.stat().st_size) if damage == "zeroed" else path.read_bytes()[:5000])
    damaged = path.read_bytes()
    ((failed, detail),) = failures(doctor(rig)).items()
    assert (failed, "damaged" in detail, path.read_bytes()) == ("history", True, damaged)


def live(sandbox):
    return [sandbox.source, *sandbox.options, "--live", "--force"]


@pytest.fixture
def leftovers(rig, sandbox):
    """All that a trial may have left, given what it printed."""
    rig.env["TMPDIR"] = str(scratch := rig.folder("tmp"))

    def find(output):
        listed = json.loads(rig.hermitfs("list", "--json").stdout)
        (name,) = set(re.findall(r"hermitfs-[0-9a-f]{10}\b", output))
        return [
            *(entry for entry in listed["sandboxes"] + listed["saved_work"] if entry["source"] != sandbox.source),
            *(sandbox.provider.machines() if sandbox.provider else []),
            *scratch.glob("hermitfs-doctor-*"),
            *rig.state.glob(f"local/{name}"),
            *Path("/tmp").glob(f"*{name}*"),
            *(argv for argv in rig.processes().values() if name in " ".join(argv)),
        ]

    return find


def test_a_live_trial_tries_everything_and_leaves_nothing(rig, sandbox, leftovers):
    workspace = populate(rig.folder(), {"private": "text"})
    ttl = ["--ttl", "1h"] * (sandbox.backend == "crabbox")
    checks = doctor(rig, *live(sandbox), *ttl, "--workspace", workspace, "--mode", "mirror", "--read-only")
    assert (failures(checks), list(checks)[-len(STEPS) :]) == ({}, STEPS)
    assert re.fullmatch(r"hermitfs [\d.]+ on Linux .*; .*\d+\.\d+.*", checks["versions"][1])
    assert (leftovers(str(checks)), rig.mounts(), contents(workspace)) == ([], [], {"private": b"text"})


@pytest.mark.backends("local", "ssh")
def test_a_live_trial_leaves_the_users_own_sandbox_alone(rig, sandbox, mount, leftovers):
    at = mount(workspace=populate(rig.folder(), {"mine": "text"}))
    before = sandbox.root.stat().st_ctime_ns, at.link()["connections"]
    checks = doctor(rig, *live(sandbox))
    assert (failures(checks), leftovers(str(checks))) == ({}, [])
    assert (sandbox.root.stat().st_ctime_ns, at.link()["connections"]) == before
    assert contents(at.path) == {"mine": b"text"}


@pytest.mark.backends("openshell", "crabbox")
def test_a_trial_whose_sandbox_is_half_made_removes_it(rig, sandbox, leftovers):
    sandbox.provider.set(fail={"warmup": 1, "create": 1})
    checks = doctor(rig, *live(sandbox))
    assert (list(failures(checks)), leftovers(str(checks))) == (["mount"], [])


@pytest.mark.backends("crabbox")
def test_a_failed_removal_is_said_and_can_be_retried(rig, sandbox):
    sandbox.provider.set(fail={"stop": 1})
    ((name, detail),) = failures(doctor(rig, *live(sandbox))).items()
    assert name == "removal"
    rig.hermitfs(*re.search(r"`hermitfs (recreate \S+)`", detail)[1].split())
    assert sandbox.provider.machines() == []


@pytest.mark.parametrize("moment", ["making", "mounted"])
def test_ctrl_c_ends_a_trial_and_leaves_nothing(rig, sandbox, leftovers, moment):
    argv = [rig.binary, "doctor", *live(sandbox), "--json"]
    trial = rig.start(*argv, stdout=subprocess.PIPE, text=True, process_group=0)
    wait_until(rig.mounts if moment == "mounted" else lambda: list(rig.state.glob("mountpoints/*/mount.log")), 60)
    os.killpg(trial.pid, signal.SIGINT)
    output = trial.communicate()[0]
    assert list(failures(checks_in(output, trial.returncode)).values()) == ["interrupted"]
    assert (leftovers(output), rig.mounts()) == ([], [])


@pytest.mark.backends("crabbox")
def test_a_trial_is_made_only_after_a_yes(rig, sandbox):
    argv = ["doctor", sandbox.source, *sandbox.options, "--live"]
    unasked = rig.hermitfs(*argv, check=False)
    assert unasked.returncode == 2 and "--force" in unasked.stderr
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"\ny\n")
    declined = rig.hermitfs(*argv, check=False, stdin=terminal)
    assert (declined.returncode, "may cost money" in declined.stderr, sandbox.provider.calls()) == (1, True, [])
    sandbox.provider.set(deny=True)
    assert "directLeases: deny" in rig.hermitfs(*argv, check=False, stdin=terminal).stdout
    os.close(keyboard)
    os.close(terminal)


def test_the_report_holds_no_secret(rig):
    said = "denied: $API_TOKEN at https://me:SECRET1@localhost/?token=SECRET2\\&v=1 with Bearer SECRET3"
    ssh = populate(rig.folder(), {"ssh": f'#!/bin/sh\necho "{said}" >&2; exit 255\n'}) / "ssh"
    ssh.chmod(0o755)
    argv = ["localhost:", "--ssh-command", ssh, "--ssh-env", "API_TOKEN", "--live", "--force"]
    done = rig.hermitfs("doctor", *argv, env={"API_TOKEN": "SECRET0"}, check=False)
    assert "denied: *** at https://me:***@localhost/?token=***" in done.stdout
    assert "SECRET" not in done.stdout + done.stderr
