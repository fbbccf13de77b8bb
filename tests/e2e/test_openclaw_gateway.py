"""The plugin and openclaw://, against a real Gateway.

OpenClaw takes many seconds to start, so the tests share one Gateway. Each has a session, and so a sandbox, of its own.
"""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import time
from pathlib import Path

import pytest

from rig import Rig, SshServer, is_mounted, populate, wait_until
from rig.commands import AWAIT_GO
from rig.openclaw import OpenClaw, ToolFailed, Turn, install, ssh_settings
from rig.standins import PYTHON, Crabbox, OpenShell

pytestmark = [pytest.mark.timeout(600), pytest.mark.plain_build]

SENT_SKILLS = ".openclaw/sandbox-skills/skills"


@pytest.fixture(scope="module")
def user():
    with Rig() as rig:
        yield rig


@pytest.fixture(scope="module")
def crabbox(user):
    return Crabbox(user)


@pytest.fixture(scope="module")
def openclaw(user, crabbox):
    programs = install() or pytest.skip("OpenClaw needs Node 24.16 or later")
    server = SshServer(user)
    ssh = ssh_settings(server, user.folder("boxes") / "a b")
    inline = {**ssh, "identityFile": "/missing", "identityData": server.key.read_text().replace("\n", "\r\n")}
    defaults = {
        "backend": "hermitfs",
        "scope": "session",
        "workspaceAccess": "rw",
        "docker": {"env": {"FROM_CONFIG": "yes"}},
    }
    agents = {
        "main": {"ssh": ssh},
        "viewer": {"ssh": inline, "workspaceAccess": "ro"},
        "boxed": {"workspaceAccess": "none"},
        "first": {"scope": "shared"},
        "second": {"scope": "shared", "workspaceAccess": "ro"},
        "bound": {"docker": {"binds": [f"{user.folder()}:/data"]}},
        "builtin": {"backend": "ssh", "ssh": ssh, "workspaceAccess": "none"},
        "leased": {"backend": "crabbox", "ssh": ssh},
        "mirrored": {},
        "locked-out": {"ssh": {**ssh, "identityFile": "/missing"}},
    }
    claw = OpenClaw(user, programs, defaults, agents)
    for agent, workspace in claw.workspaces.items():
        (workspace / "skills/own").mkdir(parents=True)
        (workspace / "skills/own/SKILL.md").write_text("---\nname: own\ndescription: a skill\n---\nbody\n")
        (populate(workspace, {"skills/own/bin/run": "echo ran"}) / "skills/own/bin/run").chmod(0o755)
        (workspace / "seeded.txt").write_text(f"from {agent}\n")
        (workspace / ".env").write_text("SECRET=stays home\n")
    claw.configure("plugins.allow", ["driver", "crabbox"])
    lease = {"binary": str(crabbox.program), "provider": "daytona", "class": "tiny"}
    claw.configure("plugins.entries.crabbox", {"enabled": True, "config": {"sandbox": lease}})
    claw.install_plugin()
    claw.start()
    return claw


@pytest.fixture
def turn(openclaw, request):
    return Turn(openclaw, "main", request.node.name)


def mountpoint(openclaw, turn):
    return openclaw.rig.state / "openclaw" / turn.name / "workspace"


def daemon(openclaw, turn):
    at = str(mountpoint(openclaw, turn))
    (pid,) = (pid for pid, argv in openclaw.rig.processes().items() if argv[1:2] == ["mount"] and at in argv)
    return pid


def query(openclaw, sql, *values):
    with contextlib.closing(sqlite3.connect(openclaw.state / "state/openclaw.sqlite")) as registry, registry:
        return registry.execute(sql, values).fetchall()


def test_file_tools_and_commands_share_one_sandbox(openclaw, turn):
    assert turn.read("seeded.txt") == "from main\n"
    turn.write("src/a.txt", "one\ntwo\n")
    turn.edit(turn.workdir / "src/a.txt", "two", "2")
    turn.patch("*** Add File: src/b/new.txt", "+new", "*** Delete File: seeded.txt")
    turn.patch("*** Update File: src/a.txt", "*** Move to: src/c.txt", "@@", "-one", "+1")
    assert (turn.workdir / "src/c.txt").read_text() == "1\n2\n"
    assert turn.exec("cat src/c.txt src/b/new.txt && echo made >src/d.txt").split() == ["1", "2", "new"]
    assert turn.read(openclaw.workspaces["main"] / "src/d.txt") == "made\n"
    assert sorted(os.listdir(turn.workdir / "src")) == ["b", "c.txt", "d.txt"]
    assert all(name in turn.ls("src") for name in ("b/", "c.txt", "d.txt"))
    assert not (turn.workdir / "seeded.txt").exists()
    assert not (turn.workdir / ".env").exists()
    assert (openclaw.workspaces["main"] / "seeded.txt").exists()

    turn.exec("chmod 750 src/c.txt")
    turn.edit("src/c.txt", "1", "one")
    assert (turn.workdir / "src/c.txt").stat().st_mode & 0o777 == 0o750
    with pytest.raises(ToolFailed, match="already exists"):
        turn.patch("*** Add File: src/c.txt", "+other")
    with pytest.raises(ToolFailed, match="larger than 3 bytes"):
        turn.bridge("readFile", filePath="src/c.txt", maxBytes=3)
    turn.bridge("rename", **{"from": "src/b", "to": "moved/b"})
    turn.bridge("remove", filePath="src", recursive=True)
    assert turn.read("moved/b/new.txt") == "new\n"
    assert turn.bridge("stat", filePath="src") is None


def test_file_tools_are_confined(openclaw, turn):
    outside = openclaw.rig.folder("outside")
    (outside / "canary").write_text("untouched")
    turn.exec(f"ln -s {outside} out; ln -s {outside}/canary last; ln -s skills alias; ln seeded.txt twin")
    for path in (outside / "canary", "../../canary", "out/canary", "last", "twin"):
        for attempt in (turn.read, lambda path: turn.write(path, "changed")):
            with pytest.raises(ToolFailed, match="escapes|EACCES|symlink|Hardlinked"):
                attempt(path)
    for path in ("skills/own/SKILL.md", "alias/own/SKILL.md", "alias/new/SKILL.md", ".agents/skills/x"):
        with pytest.raises(ToolFailed, match="read-only"):
            turn.write(path, "changed")
    assert "body" in turn.read("alias/own/SKILL.md")
    assert os.listdir(turn.workdir / "skills") == ["own"]
    assert os.listdir(outside) == ["canary"]
    assert (outside / "canary").read_text() == "untouched"


def test_commands_get_workdir_environment_and_terminal(openclaw, turn):
    turn.write("sub dir/x", "")
    assert turn.exec("pwd", workdir="sub dir") == str(turn.workdir / "sub dir")
    assert "unavailable" in turn.exec("pwd", workdir="missing")
    value = "it's $HOME `id`\nand more"
    shown = turn.exec('printf "%s|" "$VALUE" "$FROM_CONFIG" "$HOME" "$HERMITFS_EXEC_SETUP"', env={"VALUE": value})
    home = shown.split("|")[2]
    assert shown == f"{value}|yes|{home}||" and home not in ("", str(turn.workdir))
    spec = turn.exec_spec(command="test -t 0 && test -t 1 && echo terminal", env={}, usePty=True)
    assert openclaw.rig.run(*spec["argv"], env=spec["env"]).stdout.strip() == "terminal"
    with pytest.raises(ToolFailed, match="POSIX name"):
        turn.exec_spec(command="true", env={"A;id": "x"}, usePty=False)
    assert turn.call("exec", command="test -t 1 || exit 7")["details"]["exitCode"] == 7

    session = turn.call(
        "exec", command="touch begun; read -r x; echo $x >got", env={"VALUE": "unseen"}, background=True
    )
    wait_until((turn.workdir / "begun").exists)
    client = next(pid for pid, argv in openclaw.rig.processes().items() if argv[1:2] == ["exec"] and "read" in argv[-1])
    assert b"\0VALUE=" not in Path(f"/proc/{client}/environ").read_bytes()
    assert "unseen" not in str(openclaw.rig.processes())
    turn.call("process", action="write", sessionId=session["details"]["sessionId"], data="typed\n", eof=True)
    wait_until(lambda: (turn.workdir / "got").exists() and (turn.workdir / "got").read_text() == "typed\n")


def check_timeout_and_cancel(openclaw, turn, root):
    turn.exec("true")
    for limit, second in (("timeoutSeconds", 1), ("cancel_after_ms", 1000)):
        # On a busy machine, a short limit may pass before the command has begun.
        for seconds in (1, 4, 16):
            with contextlib.suppress(ToolFailed):
                turn.exec(f"touch {limit}; sleep 987 & wait", **{limit: seconds * second})
            if (root / limit).exists():
                break
        assert (root / limit).exists()
        wait_until(lambda: ["sleep", "987"] not in openclaw.rig.processes().values())


def test_timeout_and_cancel_end_the_command(openclaw, turn):
    check_timeout_and_cancel(openclaw, turn, turn.workdir)


def test_skills_are_sent_once(openclaw, request, turn):
    skill = f"{SENT_SKILLS}/own/SKILL.md"
    assert "body" in turn.read(skill)
    sent = (turn.workdir / skill).stat().st_ctime_ns
    again = Turn(openclaw, "main", request.node.name)
    assert "body" in again.exec("cat SKILL.md", workdir=str((turn.workdir / skill).parent))
    assert (turn.workdir / skill).stat().st_ctime_ns == sent


def test_other_skills_in_the_sandbox_are_replaced(openclaw, request, turn):
    assert turn.exec(f"{SENT_SKILLS}/own/bin/run") == "ran"
    populate((turn.workdir / SENT_SKILLS).parent, {".hermitfs-digest": "of other skills", "skills/old/SKILL.md": ""})
    again = Turn(openclaw, "main", request.node.name)
    assert again.bridge("stat", filePath=f"{SENT_SKILLS}/old") is None
    assert "body" in again.read(f"{SENT_SKILLS}/own/SKILL.md")
    assert os.listdir(turn.workdir / ".openclaw") == ["sandbox-skills"]


def test_ro_refuses_writes(openclaw):
    turn = Turn(openclaw, "viewer")
    assert not {"write", "edit", "apply_patch"} & set(turn.tools)
    with pytest.raises(ToolFailed, match="read-only"):
        turn.bridge("writeFile", filePath="x", data="x")
    with pytest.raises(OSError, match="Read-only"):
        (mountpoint(openclaw, turn) / "x").touch()
    assert turn.read(turn.workdir.parent / "agent/seeded.txt") == "from viewer\n"
    turn.exec("echo commands may >x")
    assert turn.read("x") == "commands may\n"


def test_local_is_the_default_and_none_is_private(openclaw):
    turn = Turn(openclaw, "boxed")
    turn.write("a", "text")
    assert turn.exec("pwd; cat a").split() == ["/sandbox", "text"]
    assert "seeded.txt" not in turn.ls()


def test_shared_scope_keeps_its_first_workspace(openclaw):
    first, second = Turn(openclaw, "first"), Turn(openclaw, "second")
    first.write("note", "shared")
    assert (second.read("seeded.txt"), second.read("note")) == ("from first\n", "shared")
    with pytest.raises(ToolFailed, match="read-only"):
        second.bridge("remove", filePath="note")


def test_binds_are_refused_by_name(openclaw):
    with pytest.raises(ToolFailed, match="sandbox.docker.binds"):
        Turn(openclaw, "bound")


def test_a_lost_mount_comes_back(openclaw, turn):
    at = mountpoint(openclaw, turn)
    os.kill(daemon(openclaw, turn), signal.SIGKILL)
    wait_until(lambda: openclaw.rig.run("stat", "-f", at, check=False).returncode)
    turn.write("after-kill", "x")
    openclaw.rig.hermitfs("unmount", at)
    turn.write("after-unmount", "x")
    assert {"after-kill", "after-unmount"} <= set(os.listdir(turn.workdir))


def test_list_explain_and_recreate(openclaw, request, turn):
    turn.write("work.txt", "unsaved")
    listing = json.loads(openclaw.cli("sandbox", "list", "--json").stdout)["containers"]
    (entry,) = (entry for entry in listing if entry["containerName"] == turn.name)
    assert (entry["backendId"], entry["running"], entry["imageMatch"]) == ("hermitfs", True, True)
    explained = openclaw.cli("sandbox", "explain", "--json", "--session", f"agent:main:{request.node.name}")
    assert json.loads(explained.stdout)["sandbox"]["runtimeWorkdir"] == str(turn.workdir)

    job = openclaw.rig.hermitfs("exec", mountpoint(openclaw, turn), "--detach", "--", "sh", "-c", AWAIT_GO).stdout
    recreate = ("sandbox", "recreate", "--session", entry["sessionKey"], "--force")
    refused = openclaw.cli(*recreate, check=False)
    assert f"is running job {job.strip()}" in refused.stdout + refused.stderr
    (turn.workdir / "go").touch()
    openclaw.cli(*recreate)
    assert not turn.workdir.parent.exists()
    assert not mountpoint(openclaw, turn).parent.exists()
    archives = openclaw.rig.state.rglob("*.tar.zst")
    assert any("work.txt" in openclaw.rig.run("tar", "-tf", archive).stdout for archive in archives)
    with pytest.raises(ToolFailed):
        turn.read("seeded.txt")
    assert "work.txt" not in Turn(openclaw, "main", request.node.name).ls()


def test_source_leaves_the_file_format_to_openclaw(openclaw):
    folder = openclaw.rig.folder("config")
    (folder / "openclaw.json").write_text('{agents: {$include: "./agents.json5"}, /* a comment */}')
    (folder / "agents.json5").write_text('{list: [{id: "old", sandbox: {mode: "all", backend: "${KIND}"}}]}')
    env = {"OPENCLAW_STATE_DIR": str(folder), "KIND": "podman"}
    done = openclaw.rig.hermitfs("explain", "openclaw://old", env=env, check=False)
    assert done.returncode and "sandbox.backend is podman" in done.stderr


def test_source_seeds_what_openclaw_then_adopts(openclaw):
    rig, at, source = openclaw.rig, openclaw.rig.folder("mnt"), "openclaw://builtin/adopted"
    rig.hermitfs("mount", source, at)
    (at / "ours").write_text("from the mount")
    assert rig.hermitfs("exec", at, "--", "printenv", "FROM_CONFIG").stdout == "yes\n"
    rig.hermitfs("unmount", at)
    turn = Turn(openclaw, "builtin", "adopted")
    assert turn.exec("cat ours; touch theirs") == "from the mount"

    rig.hermitfs("mount", source, at)
    assert {"ours", "theirs"} <= set(os.listdir(at))
    plain_source = json.loads(rig.hermitfs("status", at, "--json").stdout)["source"]
    rig.hermitfs("unmount", at)
    rig.hermitfs("recreate", plain_source, "--force")
    assert (turn.workdir / "theirs").exists()


def test_source_is_restored_after_a_loss(openclaw):
    rig, at, source = openclaw.rig, openclaw.rig.folder("mnt"), "openclaw://builtin/lost"
    rig.hermitfs("mount", source, at)
    root = rig.hermitfs("exec", at, "--", "sh", "-c", "echo work >made; pwd").stdout.strip()
    rig.hermitfs("unmount", at)
    shutil.rmtree(root)
    assert "restored" in rig.hermitfs("mount", source, at).stderr
    assert (at / "made").read_text() == "work\n"
    rig.hermitfs("unmount", at)


def test_source_attaches_to_openclaws_lease(openclaw, crabbox):
    rig, at = openclaw.rig, openclaw.rig.folder("mnt")
    turn = Turn(openclaw, "leased")
    # OpenClaw's own seed needs the exit codes that the stand-in drops.
    populate(turn.workdir, {"theirs": b"text"})
    warmups = crabbox.calls("warmup")
    rig.hermitfs("mount", "openclaw://leased", at)
    assert os.listdir(at) == ["theirs"]
    rig.hermitfs("unmount", at)
    rig.hermitfs("recreate", f"crabbox://{turn.name}", "--force")
    assert (crabbox.machines(), crabbox.calls("warmup")) == ([turn.name], warmups)
    assert {call["cwd"] for call in crabbox.calls("exec", "--id")} == {str(openclaw.workspaces["leased"])}


# The tests from here on change the Gateway that all share, so they come last.


def test_a_new_gateway_finds_its_mounts_and_prunes(openclaw):
    kept, idle = Turn(openclaw, "main", "kept"), Turn(openclaw, "main", "idle")
    with pytest.raises(ToolFailed, match="Permission denied"):
        Turn(openclaw, "locked-out")
    kept.write("before", "the restart")
    pid = daemon(openclaw, kept)
    openclaw.stop()
    aged = "container_name = ? OR session_key LIKE 'agent:locked-out:%'"
    ageing = "last_used_at_ms = 1, entry_json = json_set(entry_json, '$.lastUsedAtMs', 1)"
    assert query(openclaw, f"UPDATE sandbox_registry_entries SET {ageing} WHERE {aged} RETURNING 1", idle.name)
    openclaw.start()

    assert Turn(openclaw, "main", "kept").read("before") == "the restart"
    assert daemon(openclaw, kept) == pid
    assert not is_mounted(mountpoint(openclaw, idle))
    assert not idle.workdir.exists()
    assert not query(openclaw, f"SELECT container_name FROM sandbox_registry_entries WHERE {aged}", idle.name)


def test_openshell_keys_give_a_mirror(openclaw):
    Turn(openclaw, "mirrored", "made before")
    openshell, home = OpenShell(openclaw.rig), openclaw.workspaces["mirrored"]
    openclaw.reload_plugin({"command": str(openshell.program), "from": "base:1", "gpu": True})
    with pytest.raises(ToolFailed, match="openclaw sandbox recreate"):
        Turn(openclaw, "mirrored", "made before")

    turn = Turn(openclaw, "mirrored")
    assert openshell.calls("create", "--from", "base:1", "--gpu")
    turn.write("up.txt", "up")
    assert turn.exec("cat up.txt; echo down >down.txt") == "up"
    assert turn.read("down.txt") == (home / "down.txt").read_text() == "down\n"
    assert "body" in turn.read(".openclaw/sandbox-skills/skills/own/SKILL.md")
    for path in (".env", ".git/hooks/pre-commit", ".envrc"):  # these stay in the sandbox
        turn.write(path, "changed")
        assert turn.exec(f"cat {path}").startswith("changed")
    assert sorted(os.listdir(home)) == [".env", "down.txt", "seeded.txt", "skills", "up.txt"]
    assert (home / ".env").read_text() == "SECRET=stays home\n"


def bare_openshell(openclaw, **keys):
    """Points the plugin at a gateway of its own, whose image has neither Python nor tar."""
    openshell = OpenShell(openclaw.rig)
    openshell.set(lacks=["tar", Path(PYTHON).resolve().name])
    openclaw.reload_plugin({"command": str(openshell.program), **keys})
    return openshell


def test_a_bare_openshell_image_gets_skills_and_ends_commands(openclaw, mode):
    openshell = bare_openshell(openclaw, mode=mode)
    turn = Turn(openclaw, "mirrored", f"bare {mode}")
    assert turn.exec("python3 -V 2>&- || tar --version 2>&- || echo neither") == "neither"
    assert "body" in turn.read(f"{SENT_SKILLS}/own/SKILL.md")
    assert "own/" in turn.ls(SENT_SKILLS)
    assert "body" in turn.exec("cat SKILL.md", workdir=f"/sandbox/{SENT_SKILLS}/own")
    turn.exec("rm -f timeoutSeconds cancel_after_ms")
    check_timeout_and_cancel(openclaw, turn, openshell.disk / "sandbox")
    assert not (openclaw.workspaces["mirrored"] / ".openclaw").exists()


def test_an_openshell_image_s_workdir_needs_no_key(openclaw):
    openshell = bare_openshell(openclaw, **{"from": "app:1", "mode": "remote", "writeBehind": True})
    openshell.set(workdir="/srv/my app")
    turn = Turn(openclaw, "main", "in a workdir")
    turn.write("/srv/my app/a", "text")
    assert turn.exec("pwd; cat a") == "/srv/my app\ntext"
    assert str(turn.workdir) == str(Turn(openclaw, "main", "in a workdir").workdir) == "/srv/my app"
    status = openclaw.rig.hermitfs("status", mountpoint(openclaw, turn), "--json")
    assert json.loads(status.stdout)["write_behind"]["on"]


def test_a_bare_openshell_image_shows_the_agent_s_workspace(openclaw):
    policy = populate(openclaw.rig.folder(), {"policy.yaml": "read_write: [/sandbox, /tmp, /agent]"}) / "policy.yaml"
    bare_openshell(openclaw, policy=str(policy))
    turn = Turn(openclaw, "viewer", "bare")
    assert turn.read("/agent/seeded.txt") == "from viewer\n"
    assert all(name in turn.ls("/agent") for name in ("seeded.txt", "skills/"))
    found = turn.bridge("stat", filePath="/agent/seeded.txt")
    assert (found["type"], found["size"]) == ("file", len("from viewer\n"))
    assert turn.bridge("stat", filePath="/agent/.env") is None
    with pytest.raises(ToolFailed, match="larger than 3 bytes"):
        turn.bridge("readFile", filePath="/agent/seeded.txt", maxBytes=3)
    with pytest.raises(ToolFailed, match="does not exist|not found"):
        turn.read("/agent/missing")
    turn.exec("ln -s /etc /agent/out")
    with pytest.raises(ToolFailed, match="escapes"):
        turn.read("/agent/out/passwd")


def test_crabbox_keys_give_a_lease_that_outlasts_a_remount(openclaw):
    crabbox = Crabbox(openclaw.rig)
    keys = {"binary": str(crabbox.program), "provider": "daytona", "class": "tiny", "ttl": "2h"}
    openclaw.reload_plugin(keys)
    turn = Turn(openclaw, "main", "on a lease")
    turn.write("a", "text")
    assert turn.exec("cat a seeded.txt") == "textfrom main"
    assert crabbox.calls("warmup", "--class", "tiny", "--ttl", "2h")

    pid, machines = daemon(openclaw, turn), crabbox.machines()
    openclaw.reload_plugin({**keys, "hermitfs": str(openclaw.rig.binary)})
    assert Turn(openclaw, "main", "on a lease").read("a") == "text"
    assert daemon(openclaw, turn) != pid
    assert crabbox.machines() == machines


def test_a_lease_that_runs_out_is_followed_by_one_with_the_work(openclaw):
    crabbox = Crabbox(openclaw.rig)
    openclaw.reload_plugin({"binary": str(crabbox.program), "provider": "daytona", "class": "tiny"})
    turn = Turn(openclaw, "main", "outlives its lease")
    turn.exec("echo work >made")
    openclaw.rig.hermitfs("sync", mountpoint(openclaw, turn))
    pid, machines = daemon(openclaw, turn), crabbox.machines()
    with crabbox.lease() as lease:
        lease["expires"] = time.time() - 1
    crabbox.relay.cut()
    wait_until(lambda: pid not in openclaw.rig.processes(), 60)

    assert turn.exec("cat made seeded.txt").split() == ["work", "from", "main"]
    assert crabbox.machines() != machines
    wait_until(lambda: "as it was at step" in openclaw.log.read_text())
