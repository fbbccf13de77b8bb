"""No state of the registry is a dead end, whatever has become of the machine meanwhile."""

import re
import shlex
import time

import pytest

from rig import CommandFailed, populate
from rig.registry import listed

pytestmark = pytest.mark.plain_build
STATES = ["pending", "ready", "removing", "removing-pending"]


def provider_flags(sandbox):
    """Crabbox's configuration names no provider, so each call must."""
    if sandbox.backend != "crabbox":
        return []
    sandbox.provider.set(provider="")
    return ["--provider", "daytona"]


def enter(state, rig, sandbox, mount):
    """By the failures that lead there in use."""
    if "pending" in state:
        sandbox.provider.set(fail={"create": 1, "warmup": 1})
        with pytest.raises(CommandFailed):
            mount(*provider_flags(sandbox))
    else:
        mount(*provider_flags(sandbox)).unmount()
    if "removing" in state:
        sandbox.provider.set(fail={"delete": 1, "stop": 1})
        assert rig.hermitfs("recreate", sandbox.source, "--discard", check=False).returncode == 1
    sandbox.provider.set(fail={})
    assert [entry["state"] for entry in listed(rig)] == [state]


def unchanged(sandbox):
    pass


def vanished(sandbox):
    """The provider knows nothing of it."""
    sandbox.provider.set(leases={}, sandbox=None)


def ended(sandbox):
    if sandbox.backend == "crabbox":
        with sandbox.provider.lease() as lease:
            lease["expires"] = time.time() - 1
    else:
        with sandbox.provider.change() as state:
            state["sandbox"]["phase"] = "Error"


def advised_command(message):
    """The last one that the message names, which is its last resort."""
    commands = re.findall(r"`hermitfs (recreate [^`]+)`", message)
    assert commands, f"a dead end: {message}"
    return shlex.split(commands[-1])


def mount_as_advised(rig, sandbox, mount):
    """Does nothing but what the errors say."""
    try:
        mount(*provider_flags(sandbox))
    except CommandFailed as refusal:
        advised = rig.hermitfs(*advised_command(str(refusal)), check=False)
        if advised.returncode:
            rig.hermitfs(*advised_command(advised.stderr))
        mount(*provider_flags(sandbox))
    assert [entry["state"] for entry in listed(rig)] == ["ready"]
    assert len(sandbox.provider.machines()) == 1


@pytest.mark.backends("openshell", "crabbox")
@pytest.mark.parametrize("fate", [unchanged, vanished, ended])
@pytest.mark.parametrize("state", STATES)
def test_each_state_leads_to_a_mount_and_to_no_record(rig, sandbox, mount, state, fate):
    enter(state, rig, sandbox, mount)
    fate(sandbox)
    record, machines = rig.folder("record"), sandbox.provider.read()
    rig.run("cp", "-a", rig.state, record)

    rig.hermitfs("recreate", sandbox.source, "--discard")
    assert listed(rig) == sandbox.provider.machines() == []

    rig.run("sh", "-c", 'rm -r "$1" && mv "$2"/* "$1"', "sh", rig.state, record)
    sandbox.provider.set(**machines)
    if sandbox.backend == "crabbox":
        sandbox.provider.home.mkdir(exist_ok=True)
    mount_as_advised(rig, sandbox, mount)


@pytest.mark.backends("openshell", "crabbox")
@pytest.mark.parametrize("state", STATES)
def test_each_state_can_be_left_though_the_provider_never_answers_again(rig, sandbox, mount, state):
    enter(state, rig, sandbox, mount)
    machines = sandbox.provider.machines()
    sandbox.provider.set(outage="transport")
    refusal = rig.hermitfs("recreate", sandbox.source, "--discard", check=False).stderr
    assert len(listed(rig)) == 1

    calls = sandbox.provider.calls()
    notice = rig.hermitfs(*advised_command(refusal)).stderr
    assert {"openshell": "openshell sandbox delete", "crabbox": f"stop --id {machines[0]}"}[sandbox.backend] in notice
    assert (listed(rig), sandbox.provider.machines(), sandbox.provider.calls()) == ([], machines, calls)


@pytest.mark.backends("crabbox")
@pytest.mark.parametrize("removal_tried", [False, True])
def test_a_request_that_crabbox_never_resolves_has_a_way_out(rig, sandbox, mount, removal_tried):
    sandbox.provider.set(over_quota=True)
    with pytest.raises(CommandFailed, match="check the account's quota"):
        mount(*provider_flags(sandbox))
    sandbox.provider.set(over_quota=False)
    if removal_tried:
        assert rig.hermitfs("recreate", sandbox.source, check=False).returncode == 1
    mount_as_advised(rig, sandbox, mount)


@pytest.mark.backends("local", "ssh")
def test_a_forgotten_sandbox_keeps_its_files(rig, sandbox, mount):
    at = mount(workspace=populate(rig.folder(), {"file": "seed"}))
    (at / "file").write_text("work")
    with pytest.raises(CommandFailed, match="unmount it first"):
        rig.hermitfs("recreate", "--all", "--forget")
    at.unmount()
    assert rig.hermitfs("recreate", "--all", "--forget", "--discard", check=False).returncode == 2
    rig.hermitfs("recreate", "--all", "--forget")
    assert listed(rig) == []
    assert (mount() / "file").read_text() == "work"
