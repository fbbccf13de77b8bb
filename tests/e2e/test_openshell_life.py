"""An OpenShell sandbox's image, workspace and phases, against the stand-in."""

import json
import os
import signal

import pytest

from rig import CommandFailed, contents, populate, wait_until
from rig.registry import listed, rewrite_as_first_release
from rig.sandboxes import openshell

pytestmark = pytest.mark.plain_build

IMAGE = "registry.invalid/image:1"


@pytest.fixture
def sandbox(rig):
    return openshell(rig)


@pytest.fixture
def gateway(sandbox):
    return sandbox.provider


def images_asked_for(gateway):
    calls = [call["argv"] for call in gateway.calls("create", "--name")]
    return [argv[argv.index("--from") + 1] if "--from" in argv else None for argv in calls]


def revivals(gateway):
    return [call["argv"][1] for call in gateway.calls() if call["argv"][1:2] in (["start"], ["stop"], ["resume"])]


def leave_work(mount):
    at = mount()
    (at / "work").write_text("text")
    at.unmount()


def test_a_bare_name_is_answered_with_what_to_write(rig, gateway, mount):
    with pytest.raises(CommandFailed, match="--from: 'openclaw' names no image.*Write ghcr.io/.*/openclaw:latest"):
        mount("--from", "openclaw")
    assert listed(rig) == []
    mount()
    assert images_asked_for(gateway) == [None]


def test_a_whole_life_on_the_early_release(rig, sandbox, gateway, mount):
    gateway.set(version=gateway.OLD)
    leave_work(mount)
    gateway.change_sandbox(phase="Stopped")
    at = mount("--from", "openclaw")
    assert at.shell("cat work").stdout == "text"
    at.unmount()

    gateway.change_sandbox(phase="Error")
    with pytest.raises(CommandFailed, match="0.0.x cannot end.*hermitfs recreate"):
        mount()
    with pytest.raises(CommandFailed, match="--discard"):
        rig.hermitfs("recreate", sandbox.source)
    rig.hermitfs("recreate", sandbox.source, "--discard")
    mount("--from", "base")
    assert images_asked_for(gateway) == ["openclaw", "base"]


@pytest.mark.parametrize("corrected", [IMAGE, None])
def test_a_failed_creation_can_be_corrected(gateway, mount, corrected):
    gateway.set(missing=["registry.invalid/typo"])
    with pytest.raises(CommandFailed, match="ImagePullFailed.*other flags"):
        mount("--from", "registry.invalid/typo")
    mount(*(["--from", corrected] if corrected else []))
    assert images_asked_for(gateway) == ["registry.invalid/typo", corrected]


def test_a_namesake_of_a_failed_creation_is_not_deleted(gateway, mount):
    gateway.set(missing=[IMAGE])
    with pytest.raises(CommandFailed):
        mount("--from", IMAGE)
    gateway.change_sandbox(id="someone-else")
    with pytest.raises(CommandFailed, match="did not start again"):
        mount()
    assert gateway.machines() == ["someone-else"]


@pytest.mark.parametrize("fate", ["running", "deleted", "failed"])
def test_a_record_of_the_first_release_keeps_working(rig, sandbox, gateway, mount, fate):
    leave_work(mount)
    changes = {"state": 0} if fate == "failed" else {}
    rewrite_as_first_release(rig, {"from": "openclaw", "remote-dir": "/sandbox"}, **changes)
    if fate == "failed":
        gateway.change_sandbox(phase="Error", **{"from": "openclaw"})
    elif fate == "deleted":
        rig.run(gateway.program, "sandbox", "delete", sandbox.source.removeprefix("openshell://"))
        gateway.set(sandbox=None)
    at = mount(*(["--from", IMAGE] if fate == "deleted" else []))
    assert os.listdir(at.path) == (["work"] if fate == "running" else [])
    assert images_asked_for(gateway)[1:] == {"running": [], "deleted": [IMAGE], "failed": [None]}[fate]


def interrupt_a_pull(rig, sandbox, *flags):
    sandbox.provider.set(pulling=True)
    client = rig.start(rig.binary, "mount", sandbox.source, rig.folder("mnt"), *sandbox.options, *flags)
    wait_until(sandbox.provider.machines)
    client.send_signal(signal.SIGINT)
    assert client.wait() != 0
    wait_until(lambda: not any("create" in argv for argv in rig.processes().values()))
    sandbox.provider.set(pulling=False)


def test_an_interrupted_pull_is_awaited_beyond_the_timeout(rig, sandbox, gateway, mount):
    interrupt_a_pull(rig, sandbox, "--from", IMAGE)
    gateway.change_sandbox(next=["Provisioning"] * 7 + ["Ready"])  # the pauses between these add up to 7 s
    mount("--timeout", "4")
    assert images_asked_for(gateway) == [IMAGE]


def test_an_interrupted_pull_yields_to_another_image(rig, sandbox, gateway, mount):
    interrupt_a_pull(rig, sandbox, "--from", "registry.invalid/huge")
    mount("--from", IMAGE)
    assert images_asked_for(gateway) == ["registry.invalid/huge", IMAGE]


@pytest.mark.parametrize(
    ("condition", "failures", "steps"),
    [
        ({"phase": "Suspending", "next": ["Suspended"]}, {}, ["resume"]),
        ({"phase": "Suspended"}, {"resume": 1}, ["resume", "stop", "start"]),
        ({"phase": "Completed"}, {}, ["start"]),
        ({"phase": "Error", "reason": "MainProcessFailed"}, {}, ["start"]),
        ({"phase": "Error", "reason": "ContainerExited"}, {}, ["start", "stop", "start"]),
    ],
)
def test_a_sandbox_is_revived_with_its_files(sandbox, gateway, mount, condition, failures, steps):
    at = mount()
    (at / "work").write_text("text")
    gateway.set(fail=failures)
    gateway.change_sandbox(**condition)
    sandbox.relay.cut()
    wait_until(lambda: at.link()["connections"] == 2)
    assert (at.shell("cat work").stdout, revivals(gateway)) == ("text", steps)


def test_discard_is_never_advised_for_work_that_a_restart_brings_back(rig, sandbox, gateway, mount):
    leave_work(mount)
    gateway.change_sandbox(phase="Error", broken=True)
    for attempt in (mount, lambda: rig.hermitfs("recreate", sandbox.source)):
        with pytest.raises(CommandFailed, match="did not start again.*keeps its files") as failure:
            attempt()
        assert "--discard" not in str(failure.value)

    gateway.change_sandbox(broken=False)
    (removed,) = json.loads(rig.hermitfs("recreate", sandbox.source, "--json").stdout)["sandboxes"]
    assert "work" in rig.run("tar", "-tf", removed["saved_work"]).stdout


def test_discard_is_advised_once_the_container_is_gone(gateway, mount):
    mount().unmount()
    gateway.change_sandbox(phase="Error", lost=True)
    with pytest.raises(CommandFailed, match="its container is gone.*hermitfs recreate .* --discard"):
        mount()


def test_an_image_s_workdir_is_the_workspace(rig, sandbox, gateway, mount, mode):
    gateway.set(workdir="/srv/my app", image={".profile": "cd /tmp"})
    workspace = populate(rig.folder(), {"a": "text"})
    at = mount("--from", IMAGE, mode=mode, workspace=workspace)
    assert at.shell("pwd; cat a").stdout == "/srv/my app\ntext"
    assert rig.hermitfs("exec", at.path, "--pty", "--", "pwd").stdout == "/srv/my app\n"
    assert contents(sandbox.root).keys() == {"a", ".profile"}
    at.unmount()
    assert listed(rig)[0]["remote_dir"] == "/srv/my app"
    mount("--remote-dir", "/srv/my app", mode=mode, workspace=workspace)


def test_a_folder_outside_the_managed_roots_is_refused_and_can_be_corrected(rig, sandbox, gateway, mount):
    workspace = populate(rig.folder(), {"a": "text"})
    with pytest.raises(CommandFailed, match="'/tmp/w' must be an absolute path under /sandbox or /agent"):
        mount("--remote-dir", "/tmp/w", workspace=workspace)
    assert gateway.machines() == []

    gateway.set(workdir="/work")
    for folder in ("/tmp/w", "/workshop"):
        with pytest.raises(CommandFailed, match="must be an absolute path under /work or /sandbox or /agent"):
            mount("--from", IMAGE, "--remote-dir", folder, workspace=workspace)
    assert not (gateway.disk / "tmp/w").exists()
    mount("--remote-dir", "/work/below", workspace=workspace)
    assert contents(sandbox.root) == {"below/a": b"text"}


def test_a_folder_that_the_image_lacks_is_explained_and_can_be_left_out(rig, sandbox, gateway, mount, mode):
    gateway.set(workdir="/work")
    workspace = populate(rig.folder(), {"a": "text"})
    with pytest.raises(CommandFailed, match="own workspace is /work: leave out --remote-dir"):
        mount("--from", IMAGE, "--remote-dir", "/sandbox", mode=mode, workspace=workspace)
    assert mount(mode=mode, workspace=workspace).shell("pwd; ls -A").stdout == "/work\na\n"


def test_doctor_judges_folders_by_the_image_s_workdir(rig, sandbox, gateway, mount):
    def verdict(*flags):
        done = rig.hermitfs("doctor", sandbox.source, *sandbox.options, *flags, "--json", check=False)
        return "{verdict}: {detail}".format(**json.loads(done.stdout)["checks"][-1])

    gateway.set(workdir="/work")
    with pytest.raises(CommandFailed):
        mount("--from", IMAGE, "--remote-dir", "/sandbox")
    assert verdict() == "ok: the agent runs there, and /work exists"
    assert verdict("--remote-dir", "/work/new") == "ok: the agent runs there; the first mount makes /work/new"
    denied = verdict("--remote-dir", "/sandbox")
    assert denied.startswith("failed") and "own workspace is /work: leave out --remote-dir" in denied
    assert verdict("--remote-dir", "/tmp/w").startswith("failed: --remote-dir: '/tmp/w' must be")


def test_an_agent_folder_in_a_mirrored_workdir_is_refused(rig, gateway, mount):
    gateway.set(workdir="/work")
    with pytest.raises(CommandFailed, match="mirrored back"):
        mount("--from", IMAGE, "--agent-workspace", rig.folder(), "--remote-agent-dir", "/work/a", mode="mirror")
