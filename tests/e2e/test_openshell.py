"""The OpenShell backend, against the stand-in."""

import os
import random
import shutil
from pathlib import Path

import pytest

from rig import CommandFailed, Mount, contents, populate
from rig.sandboxes import openshell
from rig.ssh import AGENT


@pytest.fixture
def sandbox(rig):
    return openshell(rig)


@pytest.fixture
def gateway(sandbox):
    return sandbox.provider


def test_every_flag_reaches_the_cli(rig, sandbox, gateway, mount):
    policy = populate(rig.folder(), {"policy.yaml": "version: 1"}) / "policy.yaml"
    flags = f"--gateway g --openshell-workspace w --from base:1 --policy {policy} --gpu --no-auto-providers"
    mount(*flags.split(), "--providers", "a,b", "--providers", "a", "--provider", "c")
    name = sandbox.source.removeprefix("openshell://")
    assert " ".join(gateway.calls("create", "--name")[0]["argv"]) == (
        f"--gateway g --workspace w sandbox create --name {name} --from base:1 --policy {policy} --gpu "
        "--no-auto-providers --provider a --provider b --provider c --detach -- sleep infinity"
    )


def test_an_older_cli_and_a_bare_endpoint_work(gateway, mount):
    gateway.set(version=gateway.OLD, detach=False)
    assert mount("--gateway-endpoint", "http://gateway.invalid/?a='b'").shell("pwd").stdout == "/sandbox\n"
    assert gateway.calls("create", "--name")[0]["argv"][-5:] == ["--from", "openclaw", "--auto-providers", "--", "true"]
    assert gateway.calls("ssh-proxy")[0]["argv"][-2:] == ["--server", "http://gateway.invalid/?a='b'"]


@pytest.mark.parametrize(
    ("outage", "message"),
    [
        ("transport", r"cannot be reached.*\(transport error: tcp connect error: Connection refused"),
        ("login", "refuses the login"),
        ("workspace", "workspace 'default' not found"),
    ],
)
def test_an_outage_creates_nothing(gateway, mount, outage, message):
    gateway.set(outage=outage)
    with pytest.raises(CommandFailed, match=message):
        mount()
    assert gateway.calls("create") == []


def test_a_sandbox_is_awaited_started_or_explained(gateway, mount):
    mount().unmount()
    gateway.change_sandbox(phase="Provisioning", next=["Provisioning", "Stopping", "Stopped"])
    mount().unmount()
    assert len(gateway.calls("start")) == 1

    gateway.change_sandbox(phase="Provisioning")
    # That second bounds each call too, and a busy machine may spend it on one.
    with pytest.raises(CommandFailed, match="still Provisioning after 1s|did not finish within 1 s"):
        mount("--timeout", "1")
    assert gateway.read()["created"] == 1


def test_a_mount_starts_its_stopped_sandbox_but_never_makes_another(sandbox, gateway, mount):
    at = mount()
    gateway.change_sandbox(phase="Stopped")
    sandbox.relay.cut()
    (at / "a").write_text("text")
    assert (sandbox.root / "a").read_text() == "text"

    gateway.change_sandbox(name="other")
    sandbox.relay.cut()
    with pytest.raises(OSError, match="Stale"):
        (at / "b").write_text("text")
    assert gateway.read()["created"] == 1


@pytest.mark.parametrize("mode", ["remote", "mirror"])
def test_the_image_s_files_stay(rig, sandbox, gateway, mount, mode):
    image = {".profile": "echo 'so does the workspace'", ".venv/python": "program"}
    gateway.set(image=image)
    workspace = populate(rig.folder(), {"a": "text"})
    mount(mode=mode, workspace=workspace).unmount()
    assert contents(sandbox.root).keys() == {"a", *image}
    assert os.listdir(workspace) == ["a"]


@pytest.mark.plain_build
def test_a_large_agent_does_not_overrun_a_slow_sandbox(rig, sandbox, gateway):
    slow_head = '#!/bin/sh\nsleep 0.5\nexec /usr/bin/head "$@"\n'
    gateway.set(image={".profile": "chmod +x bin/head; PATH=/sandbox/bin:$PATH", "bin/head": slow_head})
    folder = rig.folder("padded")
    os.truncate(shutil.copy(AGENT, folder), 8 << 20)
    rig.binary = Path(shutil.copy(rig.binary, folder))
    assert Mount(rig, sandbox).shell("echo ok").stdout == "ok\n"


def test_a_workspace_means_mirror_mode(rig, sandbox):
    at, workspace = rig.folder("mnt"), rig.folder()
    rig.hermitfs("mount", sandbox.source, at, *sandbox.options, "--workspace", workspace)
    rig.hermitfs("exec", at, "--", "touch", "made")
    assert os.listdir(workspace) == ["made"]


def test_only_the_record_resumes_a_cut_seed(rig, sandbox, gateway, mount):
    gateway.set(image={".bashrc": ""})
    workspace = populate(rig.folder(), {f"{n}": random.Random(n).randbytes(1 << 20) for n in range(12)})
    sandbox.relay.cut_after(8 << 20)
    with pytest.raises(CommandFailed):
        mount(workspace=workspace)
    with pytest.raises(CommandFailed, match="seed of .* is unfinished"):
        mount()
    at = mount(workspace=workspace)
    assert contents(sandbox.root) == contents(workspace) | {".bashrc": b""}

    (at / "0").write_text("edited")
    at.unmount()
    assert (mount(workspace=workspace) / "0").read_text() == "edited"


def test_a_large_transfer_survives_rekeys_and_the_input_limit(rig):
    sandbox = openshell(rig, rekey_bytes=1 << 20)
    data = random.Random(1).randbytes(12 << 20)
    at = Mount(rig, sandbox)
    assert at.exec("tee", "copy", input=data, text=False).stdout == data
    assert (sandbox.root / "copy").read_bytes() == data
    assert sandbox.provider.key_exchanges() > 5
    assert at.link()["connections"] == 1


def test_a_terminal_is_a_second_channel_of_the_same_session(rig, gateway, mount):
    at = mount()
    assert at.shell("exec 3<>/dev/ptmx", check=False).returncode != 0
    (at / "a folder").mkdir()
    script = 'test -t 0; read line; echo "$line $SECRET $PWD" | tee made; kill -TERM $$'
    argv = ["exec", at / "a folder", "--pty", "-e", "SECRET", "--", "sh", "-ec", script]
    done = rig.hermitfs(*argv, input="typed\n", env={"SECRET": "it's $hidden"}, check=False)
    assert (done.returncode, done.stdout) == (143, "typed\ntyped it's $hidden /sandbox/a folder\n")
    assert (at / "a folder/made").read_text().startswith("typed")
    assert len(gateway.calls("ssh-proxy")) == 1
    assert "hidden" not in (gateway.folder / "server-log").read_text()


def test_a_policy_that_denies_the_agent_folder_is_named(rig, mount):
    with pytest.raises(CommandFailed, match="policy.* den.* the agent folder"):
        mount("--agent-workspace", populate(rig.folder(), {"a": "text"}))


def test_someone_else_s_sandbox_is_neither_seeded_nor_removed(rig, sandbox, gateway, mount):
    populate(sandbox.root, {"theirs": "text"})
    at = mount(workspace=populate(rig.folder(), {"ours": "text"}))
    assert "was not copied" in at.result.stderr
    at.unmount()
    rig.hermitfs("recreate", sandbox.source)
    assert contents(sandbox.root) == {"theirs": b"text"}
    assert gateway.calls("create") == gateway.calls("delete") == []


def test_a_refused_creation_leaves_no_claim_on_the_name(rig, sandbox, gateway, mount):
    gateway.set(deny=True)
    with pytest.raises(CommandFailed, match="policy is invalid"):
        mount()
    populate(sandbox.root, {"theirs": "text"})
    rig.hermitfs("recreate", "--all")
    assert contents(sandbox.root) == {"theirs": b"text"}


def test_a_namesake_is_not_removed(rig, sandbox, gateway, mount):
    mount().unmount()
    gateway.change_sandbox(id="someone-else")
    rig.hermitfs("recreate", sandbox.source)
    assert gateway.machines() == ["someone-else"]


def test_another_image_or_policy_needs_a_recreate(rig, mount):
    policy = populate(rig.folder(), {"policy.yaml": "version: 1"}) / "policy.yaml"
    mount("--from", "base:1", "--policy", policy).unmount()
    mount().unmount()
    with pytest.raises(CommandFailed, match="its from is base:1, not other.*recreate is needed"):
        mount("--from", "other")
    policy.write_text("version: 2")
    with pytest.raises(CommandFailed, match="policy file has changed.*recreate is needed"):
        mount("--policy", policy)
