"""The Crabbox backend, against the stand-in."""

import calendar
import json
import os
import shutil
import signal
import subprocess
import time

import pytest

from rig import HERMITFS, CommandFailed, contents, populate, wait_until
from rig.registry import listed, rewrite_as_first_release
from rig.sandboxes import crabbox


@pytest.fixture
def sandbox(rig):
    return crabbox(rig)


@pytest.fixture
def provider(sandbox):
    return sandbox.provider


def saved_files(rig):
    (saved,) = json.loads(rig.hermitfs("list", "--json").stdout)["saved_work"]
    return rig.run("tar", "-tf", saved["path"]).stdout


def test_flags_reach_warmup_and_the_rest_is_left_to_crabbox(provider, mount):
    mount("--class", "small", "--ttl", "2h").unmount()
    (lease,) = provider.machines()
    warmup = f"warmup --provider daytona --class small --lease-id {lease} --slug hermitfs --keep --ttl 2h"
    assert [" ".join(call["argv"]) for call in provider.calls()] == [
        "exec --check",
        warmup,
        f"inspect --id {lease} --json --provider daytona",
        f"exec --id {lease} --provider daytona -- /bin/sh -c exec /bin/sh",
    ]
    assert "its class is small, not large" in mount("--class", "large").result.stderr
    assert " ".join(provider.calls("warmup")[1]["argv"]) == warmup


@pytest.mark.parametrize(
    ("state", "flags", "message"),
    [
        ({"version": "0.56.0"}, [], r"version 0\.56\.0.*0\.77\.0 or later.*doctor --fix"),
        ({}, ["--provider", "half"], "provider 'half' is unsupported"),
        ({}, ["--provider", "other"], "provider 'other' is unsupported"),
        ({"provider": ""}, [], "give --provider"),
    ],
)
def test_nothing_is_allocated_unless_the_check_passes(rig, provider, mount, state, flags, message):
    provider.set(**state)
    with pytest.raises(CommandFailed, match=message):
        mount(*flags)
    assert provider.calls("warmup") == []
    assert "No sandboxes" in rig.hermitfs("list").stdout


def test_a_policy_refusal_is_reported_and_final(provider, mount):
    provider.set(deny=True)
    with pytest.raises(CommandFailed, match="policy refuses"):
        mount()
    assert len(provider.calls("warmup")) == 1
    assert provider.machines() == provider.calls("exec", "--id") == []


def test_the_binary_is_the_flag_s_then_a_sibling_build_then_the_one_in_path(rig, provider):
    checkouts = rig.folder("checkouts")
    (checkouts / "hermitfs/build").mkdir(parents=True)
    for built in (HERMITFS, *HERMITFS.parent.glob("hermitfs-agent-*[0-9]")):
        shutil.copy(built, checkouts / "hermitfs/build")
    rig.binary = checkouts / "hermitfs/build/hermitfs"
    rig.env["PATH"] = f"{provider.folder}:{rig.env['PATH']}"
    assert str(provider.program) in rig.hermitfs("doctor", "crabbox://a").stdout

    (checkouts / "crabbox/bin").mkdir(parents=True)
    sibling = shutil.copy(provider.program, checkouts / "crabbox/bin")
    assert str(sibling) in rig.hermitfs("doctor", "crabbox://a").stdout
    assert str(provider.program) in rig.hermitfs("doctor", "crabbox://a", "--binary", provider.program).stdout


def test_every_call_runs_in_the_workspace_that_reserved_the_lease(rig, sandbox, provider, mount):
    workspace = rig.folder()
    mount(workspace=workspace).unmount()
    mount().unmount()
    rig.hermitfs("recreate", sandbox.source, cwd="/")
    assert {call["cwd"] for call in provider.calls()} == {str(workspace)}
    assert provider.machines() == []


def test_crabbox_never_runs_inside_a_mount(rig, sandbox, provider, mount):
    at = rig.folder("mnt")
    with pytest.raises(CommandFailed, match="inside a mount"):
        rig.hermitfs("mount", sandbox.source, at, *sandbox.options, cwd=at)
    with pytest.raises(CommandFailed, match="inside a mount"):
        rig.hermitfs("mount", "crabbox://other", rig.folder("mnt"), *sandbox.options, cwd=mount().path)
    assert {call["cwd"] for call in provider.calls()} == {str(rig.home)}


def test_no_credential_is_shown_stored_or_sent(rig, provider, mount):
    rig.env["DAYTONA_API_KEY"] = "dtn_secret_key"
    provider.set(fail={"warmup": 1})
    with pytest.raises(CommandFailed) as failure:
        mount("--verbose")
    at = mount("--verbose")
    assert "dtn_secret" not in f"{failure.value}{at.result.stderr}{at.exec('env').stdout}"
    assert [name for name, data in contents(rig.state).items() if b"dtn_secret" in data] == []


def test_reading_a_thousand_files_costs_one_exec(sandbox, provider, mount):
    files = {f"{n % 30}/{n}": f"{n}".encode() for n in range(1000)}
    populate(sandbox.root, files)
    assert contents(mount().path) == files
    assert len(provider.calls("exec", "--id")) == 1


def test_an_idle_channel_closes_and_a_stopped_machine_resumes(rig, sandbox, provider, mount):
    at = mount("--linger", "300ms")
    (at / "a").write_text("before")
    assert (at / "a").read_text() == "before"
    wait_until(lambda: at.link()["state"] == "resting")
    # That state is shown from the goodbye on, and the gap begins only with the carrier's end.
    wait_until(lambda: not any("--id" in argv for argv in rig.processes().values()))
    with provider.lease() as lease:
        lease["state"] = "stopped"
    (sandbox.root / "a").write_text("during")
    assert (at / "a").read_text() == "during"
    assert len(provider.calls("warmup")) == 1


def test_a_waiting_stop_gets_its_turn_while_the_mount_is_busy(rig, provider, mount):
    at = mount("--max-open", "1s")
    writer = rig.start("sh", "-c", f"while echo text >{at.path}/a; do :; done", stderr=subprocess.DEVNULL)
    wait_until((at / "a").exists)
    (lease,) = provider.machines()
    rig.run(provider.program, "stop", "--current-repo", "--id", lease, timeout=30)
    writer.wait(30)
    assert provider.machines() == []


def test_a_killed_daemon_leaves_no_exec_that_holds_the_lease(rig, provider, mount):
    os.kill(mount().status()["pid"], signal.SIGKILL)
    (lease,) = provider.machines()
    rig.run(provider.program, "stop", "--current-repo", "--id", lease, timeout=30)
    assert provider.machines() == []


def expire(provider):
    with provider.lease() as lease:
        lease["expires"] = time.time() - 1


def move_claim(provider):
    with provider.lease() as lease:
        lease["repository"] = "/elsewhere"


def break_api(provider):
    provider.set(outage=True)


@pytest.mark.parametrize(
    ("fault", "message"), [(expire, "has expired"), (move_claim, "claim has moved"), (break_api, "cannot be reached")]
)
def test_each_way_to_lose_a_lease_has_its_message_and_allocates_nothing(rig, sandbox, provider, mount, fault, message):
    at = mount()
    fault(provider)
    sandbox.relay.cut()
    wait_until(lambda: message in rig.hermitfs("status", at.path, check=False).stdout)
    assert len(provider.calls("warmup")) == len(provider.read()["leases"]) == 1


@pytest.mark.parametrize(("fault", "message"), [(move_claim, "claim has moved"), (break_api, "cannot be reached")])
def test_a_lease_that_may_still_exist_is_never_replaced(provider, mount, fault, message):
    mount().unmount()
    fault(provider)
    with pytest.raises(CommandFailed, match=message):
        mount()
    assert len(provider.read()["leases"]) == 1


def test_an_expired_lease_is_replaced_only_once_it_is_proved_gone(rig, provider, mount):
    at = mount()
    (at / "work").write_text("text")
    at.unmount()
    provider.set(grace=3600)
    expire(provider)
    with pytest.raises(CommandFailed, match="has expired"):
        mount()
    assert len(provider.read()["leases"]) == 1

    provider.set(grace=0)
    at = mount()
    assert "making a new one. The old one's work is in" in at.result.stderr
    assert (os.listdir(at.path), len(provider.machines())) == ([], 1)
    assert "work" in saved_files(rig)


def test_work_is_saved_while_mounted_when_the_lease_is_about_to_end(rig, sandbox, provider, mount):
    provider.set(grace=3600)
    populate(sandbox.root, {"work": "text"})
    at = mount("--ttl", "1s")
    assert "expires" in at.result.stdout + at.result.stderr
    wait_until(lambda: json.loads(rig.hermitfs("list", "--json").stdout)["saved_work"])
    assert "work" in saved_files(rig)


def test_an_uncertain_reservation_is_replayed_before_it_is_stopped(rig, sandbox, provider, mount):
    provider.set(fail={"warmup": 1})
    with pytest.raises(CommandFailed, match="did not start in time"):
        mount()
    before = len(provider.calls())
    rig.hermitfs("recreate", sandbox.source)
    calls = [call["argv"][0] for call in provider.calls()[before:]]
    assert calls == ["stop", "inspect", "exec", "warmup", "inspect", "stop"]
    assert provider.machines() == []


def test_another_provider_needs_a_recreate(mount):
    mount("--provider", "daytona").unmount()
    with pytest.raises(CommandFailed, match="its provider is daytona, not other.*recreate is needed"):
        mount("--provider", "other")


def test_an_attached_lease_is_neither_warmed_up_nor_stopped(rig, sandbox, provider, mount):
    lease = "cbx_0123456789ab"
    rig.run(provider.program, "warmup", "--lease-id", lease, "--slug", "theirs", "--keep")
    populate(sandbox.root, {"theirs": "text"})
    sandbox.source = f"crabbox://{lease}"
    at = mount("--attach-only")
    assert os.listdir(at.path) == ["theirs"]
    at.unmount()
    mount().unmount()  # the record remembers whose it is
    rig.hermitfs("recreate", "--all")
    assert (provider.machines(), len(provider.calls("warmup"))) == ([lease], 1)


@pytest.mark.parametrize(
    ("state", "flags", "message"),
    [
        ({"snapshot": False}, [], "needs a class of machine or a snapshot; give --class small"),
        ({}, ["--class", "enormous"], "no such class"),
        ({"logged_out": True}, [], "no login for Daytona"),
    ],
)
def test_a_refused_request_is_explained_and_can_be_corrected(rig, provider, mount, state, flags, message):
    provider.set(provider="", **state)
    with pytest.raises(CommandFailed, match=message):
        mount("--provider", "daytona", *flags)
    assert listed(rig) == []
    provider.set(logged_out=False)
    mount("--provider", "daytona", "--class", "small")
    with provider.lease() as lease:
        assert lease["intent"]["class"] == "small"


def test_a_request_that_an_outage_cut_off_can_be_corrected(provider, mount):
    provider.set(outage=True)
    with pytest.raises(CommandFailed, match="cannot be reached"):
        mount("--class", "tiny")
    provider.set(outage=False)
    mount("--class", "large")
    with provider.lease() as lease:
        assert lease["intent"]["class"] == "large"


def test_a_lease_keeps_its_provider_when_the_configuration_changes(rig, sandbox, provider, mount):
    mount().unmount()
    provider.set(provider="other")
    mount().unmount()
    mount("--provider", "daytona").unmount()
    rig.hermitfs("recreate", sandbox.source)
    assert provider.machines() == []


def expiry_on_record(rig):
    return calendar.timegm(time.strptime(listed(rig)[0]["expires"], "%Y-%m-%dT%H:%M:%SZ"))


def test_the_expiry_is_the_deletion_and_not_the_idle_deadline(rig, provider, mount):
    at = mount("--ttl", "4h", "--idle-timeout", "1s")
    with provider.lease() as lease:
        assert expiry_on_record(rig) == int(lease["expires"])
    assert at.status()["expiry"]["seconds_left"] > 3 * 3600


@pytest.mark.parametrize("origin", ["first release", "no labels"])
def test_prune_asks_before_it_takes_a_lease_for_expired(rig, provider, mount, origin):
    """Either record holds the idle deadline."""
    provider.set(labels=origin != "no labels")
    mount("--ttl", "4h", "--idle-timeout", "1ms").unmount()
    if origin == "first release":
        rewrite_as_first_release(rig, expires_s=int(time.time()) - 60)
    assert expiry_on_record(rig) <= time.time()
    for outage in (True, False):
        provider.set(outage=outage)
        assert "Nothing to remove" in rig.hermitfs("prune").stdout
    assert listed(rig)[0]["state"] == "ready"

    expire(provider)
    assert "it has expired" in rig.hermitfs("prune").stdout
    assert listed(rig) == []


def test_a_mount_corrects_the_expiry_that_the_first_release_recorded(rig, mount):
    mount("--ttl", "4h").unmount()
    rewrite_as_first_release(rig, expires_s=int(time.time()) - 60)
    assert mount().status()["expiry"]["seconds_left"] > 3 * 3600


def test_a_lease_that_crabbox_has_forgotten_is_not_replaced_unasked(rig, sandbox, provider, mount):
    mount().unmount()
    provider.set(leases={})
    for attempt in (mount, lambda: rig.hermitfs("recreate", sandbox.source)):
        with pytest.raises(CommandFailed, match="does not know the lease.*--discard"):
            attempt()
    rig.hermitfs("recreate", sandbox.source, "--discard")
    assert listed(rig) == provider.machines() == []
