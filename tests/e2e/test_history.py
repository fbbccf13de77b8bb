"""`log`, `diff`, `pull`, `push`, `undo` and `redo`, on the history that the host keeps."""

import json
import os
import pty
import re
import shlex
import shutil

import pytest

from rig import contents, kill, populate, wait_until

pytestmark = pytest.mark.backends("ssh")
both_modes = pytest.mark.parametrize("mode", ["remote", "mirror"])
LINES = "".join(f"line {n}\n" for n in range(20))


@pytest.fixture
def project(rig, mount):
    """Mounts a workspace that holds `files`. `at.do(COMMAND, ...)` runs hermitfs in that workspace."""

    def mounted(files, *options, mode="remote", git=False):
        workspace = populate(rig.folder("workspace"), files)
        if git:
            rig.run("git", "init", workspace)
        at = mount(*options, mode=mode, workspace=workspace)
        at.do = lambda *argv, **more: rig.hermitfs(*argv, cwd=at.workspace, **more)
        at.steps = lambda: json.loads(at.do("log", "--json").stdout)["steps"][::-1]
        return at

    return mounted


def append(path, text):
    """In one write, which no pause can split into two steps."""
    with open(path, "a") as file:
        file.write(text)


@both_modes
def test_each_command_is_a_step(project, mode):
    at = project({"a": "a\n", "b": "b\n"}, mode=mode)
    at.shell("echo 1 > a; echo new > c")
    at.exec("true")
    at.exec("env", "-u", "OTHER", "TOKEN=secret", "sh", "-c", "rm b; exit 3", check=False)
    at.sync()
    found = [(step["kind"], step["status"], step["added"], step["modified"], step["deleted"]) for step in at.steps()]
    assert found == [("command", 0, 1, 1, 0), ("command", 3, 0, 0, 1)]
    at.unmount()
    log = at.do("log").stdout
    assert "echo 1 > a" in log and "secret" not in log
    assert at.do("diff", "--step", 1, "--name-status").stdout == "M\ta\nA\tc\n"
    assert "-a\n+1\n" in at.do("diff", "--step", 1).stdout


def test_git_applies_the_diff(rig, project, sandbox):
    files = {"text": LINES, "moved": LINES * 2, "gone": "x\n", "script": "s\n", "binary": b"\0old", "dead": b"\0"}
    at = project(files | {"shape": "file", "emptied": b"\0\1"})
    copy = shutil.copytree(at.workspace, rig.folder() / "copy")
    populate(sandbox.root, {'odd "name"\té\n': "no newline", "new binary": os.urandom(5000), "empty": ""})
    at.shell(
        "sed -i s/7/seven/ text; mkdir d; mv moved d/; rm gone dead shape; chmod +x script; printf '\\0new' > binary;"
        "ln -s text link; ln -s text shape; : > emptied"
    )
    at.sync()
    patch = at.do("diff", "--binary", text=False)
    assert b"rename from moved" in patch.stdout and b"pull --at" in patch.stderr
    rig.run("git", "apply", "--binary", cwd=copy, input=patch.stdout, text=False)
    assert contents(copy) == contents(sandbox.root)
    assert os.access(copy / "script", os.X_OK) and os.readlink(copy / "shape") == "text"
    assert "text" in at.do("diff", "--stat").stdout


def test_the_sandbox_cannot_steer_a_terminal(rig, project):
    at = project({"a": "a\n"})
    at.shell("printf '\\033]0;title\\007\\n' > a")
    at.sync()
    assert "+\x1b]0;title\x07\n" in at.do("diff").stdout
    master, terminal = pty.openpty()
    rig.callback(os.close, master)
    rig.callback(os.close, terminal)
    at.do("diff", stdout=terminal, env={"PAGER": "sed s/^/paged:/", "TERM": "xterm", "NO_COLOR": ""})
    shown = os.read(master, 1 << 16)
    assert b"paged:\x1b[32m+" in shown and b"\x1b]" not in shown and b"\x07" not in shown


def test_pull_at_brings_what_was_reviewed(project):
    at = project({"a": "a\n"})
    at.shell("echo reviewed > a")
    at.sync()
    assert "--at 1" in at.do("diff").stderr
    assert at.status()["history"]["to_pull"] == 1
    at.shell("echo later > a; echo later > b")
    at.do("pull", "--at", 1)
    assert contents(at.workspace) == {"a": b"reviewed\n"}
    assert at.do("pull").stdout == "update a\nadd b\n"
    assert at.do("diff").stdout == ""


def test_pull_and_push_merge_by_line(project, sandbox):
    at = project({"merged": LINES, "rival": "0\n"})
    populate(at.workspace, {"merged": LINES.replace("line 1\n", "host\n"), "rival": "host\n", "own": "own"})
    at.shell("sed -i 's/line 18/sandbox/' merged; echo sandbox > rival")
    assert "conflict: rival" in at.do("pull", check=False).stderr
    (copy,) = at.workspace.glob("rival.conflict-*")
    assert (copy.read_text(), (at.workspace / "rival").read_text()) == ("sandbox\n", "host\n")
    assert (at.workspace / "merged").read_text() == LINES.replace("line 1\n", "host\n").replace("line 18", "sandbox")
    copy.unlink()
    at.do("push")
    assert contents(sandbox.root) == contents(at.workspace) == contents(at.path)
    assert at.do("pull").stdout == ""


@both_modes
def test_naming_a_path_accepts_it_unless_it_is_protected(project, mode):
    at = project({"a": "a\n"}, mode=mode)
    at.shell("echo run > .mcp.json; mkdir -p node_modules/p .git/hooks; echo p > node_modules/p/f; : > .git/hooks/x")
    at.do("pull", check=False)
    assert contents(at.workspace) == {"a": b"a\n"}
    assert "+run\n" in at.do("diff", "--", ".mcp.json").stdout
    at.do("pull", "--", ".mcp.json", "node_modules/p")
    assert at.do("pull", "--", ".git/hooks/x", check=False).returncode == 1
    assert contents(at.workspace) == {"a": b"a\n", ".mcp.json": b"run\n", "node_modules/p/f": b"p\n"}


@both_modes
def test_undo_and_redo_reach_both_sides(project, sandbox, mode):
    at = project({"a": "0\n", "b": "0\n"}, mode=mode)
    states = [contents(at.workspace)]
    for script in ("echo 1 > a; echo 1 > b", "rm a; mkdir d; echo 2 > d/c"):
        at.shell(script)
        states.append(contents(sandbox.root))
    at.do("pull")
    for command, state in [
        (["undo", "--step", 2, "--dry-run"], states[2]),
        (["undo", "--step", 2], states[1]),
        (["redo"], states[2]),
        (["undo", "--to", 0], states[0]),
        (["redo"], states[2]),
    ]:
        at.do(*command)
        assert contents(at.workspace) == contents(sandbox.root) == state, command


@both_modes
def test_undo_of_a_path_leaves_the_rest(project, sandbox, mode):
    at = project({"a": "0\n", "b": "0\n"}, mode=mode)
    at.shell("echo 1 > a; echo 1 > b")
    at.shell("echo 2 > b")
    assert at.do("undo", "--", "a").stdout == "update a\n"
    assert contents(sandbox.root) == {"a": b"0\n", "b": b"2\n"}


@both_modes
@pytest.mark.parametrize("agent", [False, True])
def test_a_bare_undo_passes_over_a_person_s_writes(project, sandbox, mode, agent):
    at = project({"a": "0\n", "b": "0\n"}, *["--agent-writes"] * agent, mode=mode)
    at.shell("echo 1 > a")
    append(at / "b", "1\n")
    at.do("undo")
    assert contents(sandbox.root) == ({"a": b"1\n", "b": b"0\n"} if agent else {"a": b"0\n", "b": b"0\n1\n"})
    assert [step["kind"] for step in at.steps()] == ["command", "agent" if agent else "mount", "undo"]


def test_an_agent_cannot_wipe_a_mirror_through_the_mount(project):
    at = project({f"src/f{n}": str(n) for n in range(60)}, "--agent-writes", mode="mirror")
    with pytest.raises(PermissionError):
        shutil.rmtree(at / "src")
    at.do("undo", "--to", 0)
    assert len(contents(at.workspace)) == 60


def test_a_mount_without_a_workspace_downloads_nothing(rig, mount):
    at = mount()
    at.shell("head -c 3000000 /dev/urandom > big")
    at.sync()
    assert at.link()["bytes_received"] < 100_000
    assert "--workspace" in rig.hermitfs("log", at.path, check=False).stderr


@both_modes
def test_pull_at_leaves_what_the_host_has_sent_since(project, sandbox, mode):
    at = project({"a": LINES, "b": "0\n", "gone": "0\n"}, mode=mode)
    at.shell("sed -i 's/line 18/reviewed/' a")
    at.sync()
    text = (at.workspace / "a").read_text().replace("line 1\n", "host\n")
    populate(at.workspace, {"a": text, "b": "host\n", "new": "host\n"})
    (at.workspace / "gone").unlink()
    at.do("push" if mode == "remote" else "sync")
    wanted = contents(sandbox.root)
    assert b"host" in wanted["a"] and b"reviewed" in wanted["a"]
    for command in (["pull", "--at", 1], ["pull"]):
        at.do(*command)
        assert contents(at.workspace) == contents(sandbox.root) == wanted


def test_a_chmod_and_an_edit_both_hold(project, sandbox):
    at = project({"down": "0\n", "up": "0\n"})
    at.shell("chmod +x down; echo 1 > up")
    (at.workspace / "down").write_text("1\n")
    (at.workspace / "up").chmod(0o755)
    at.do("push", "--", "up")
    at.do("pull")
    at.do("push")
    for root in (at.workspace, sandbox.root):
        assert contents(root) == {"down": b"1\n", "up": b"1\n"}
        assert os.access(root / "down", os.X_OK) and os.access(root / "up", os.X_OK)


def test_a_copied_or_moved_workspace_gets_no_false_conflict(rig, project, mount, sandbox):
    at = project({"a": "0\n"})
    at.shell("echo 1 > a; echo 1 > b")
    at.do("pull")
    copy = shutil.copytree(at.workspace, rig.folder() / "copy")
    at.shell("echo 2 > a; rm b")
    at.do("pull", "--to", copy)
    assert contents(copy) == contents(sandbox.root)
    at.unmount()
    moved = at.workspace.rename(rig.folder() / "moved")
    rig.hermitfs("pull", mount(workspace=moved).path)
    assert contents(moved) == contents(sandbox.root)


def test_work_that_was_ignored_afterwards_is_named(rig, mount):
    rig.run("git", "init", workspace := populate(rig.folder("workspace"), {".gitignore": ""}))
    at = mount(workspace=workspace)
    at.shell("echo work > notes")
    at.sync()
    at.shell("echo notes > .gitignore")
    assert "left out: notes" in rig.hermitfs("pull", at.path).stderr
    rig.hermitfs("pull", at.path, "--", "notes")
    assert (at.workspace / "notes").read_text() == "work\n"


def follow_advice(rig, result):
    assert result.returncode == 1
    rig.hermitfs(*shlex.split(re.search("run `hermitfs (.*)`", result.stderr)[1]))


@both_modes
def test_undo_s_advice_works(rig, project, sandbox, mode):
    at = project({"d/a b": "0\n"}, mode=mode)
    at.shell("echo 1 > 'd/a b'")
    at.do("pull")
    (at.workspace / "d/a b").write_text("host\n")
    refused = at.do("undo", "--step", 1, check=False)
    assert not at.steps()[0]["undone"]
    (at.workspace / "d/a b").unlink()
    follow_advice(rig, refused)
    assert contents(at.workspace) == contents(sandbox.root) == {"d/a b": b"0\n"}


def test_a_secret_that_was_pushed_can_be_taken_back(rig, project, sandbox):
    at = project({"a": "0\n", ".env": "secret\n"})
    at.do("push", "--", ".env")
    assert (sandbox.root / ".env").exists()
    follow_advice(rig, at.do("undo", check=False))
    assert not (sandbox.root / ".env").exists() and (at.workspace / ".env").exists()


@both_modes
def test_a_command_that_swaps_a_file_for_a_link_out_is_a_step(rig, project, sandbox, mode):
    at = project({"a": "0\n"}, mode=mode)
    at.shell("echo 1 > a; echo 1 > b")
    at.sync()
    at.shell("ln -sf /nowhere a")
    refused = at.do("undo", check=False)
    at.shell("rm a")
    follow_advice(rig, refused)
    assert contents(sandbox.root) == {"a": b"1\n", "b": b"1\n"}


@both_modes
def test_undo_names_what_its_step_hid_and_the_advice_takes_it_back(rig, project, sandbox, mode):
    at = project({"a": "0\n", "g/f": "0\n", "g/gone": "0\n"}, mode=mode)
    at.shell("echo 1 > a; mkdir g/node_modules; echo own > g/node_modules/p")
    before = contents(sandbox.root)
    at.shell("touch g/pyvenv.cfg; echo x > g/f; rm g/gone")
    refused = at.do("undo", check=False)
    assert "not undone: g:" in refused.stderr and (sandbox.root / "a").read_text() == "1\n"
    follow_advice(rig, refused)
    assert contents(sandbox.root) == before
    at.do("pull")
    assert contents(at.workspace) == {"a": b"1\n", "g/f": b"0\n", "g/gone": b"0\n"}


@pytest.mark.parametrize("by_git", [False, True])
def test_pull_at_brings_what_was_hidden_later(project, by_git):
    at = project({"g/f": "0\n"}, git=by_git)
    at.shell("echo reviewed | tee g/f g/new")
    at.shell(
        "echo '*' > g/.gitignore; echo later | tee g/f g/later" if by_git else "touch g/pyvenv.cfg; echo later > g/f"
    )
    at.sync()
    assert at.do("pull", "--at", 2, "--dry-run").stdout == ""
    at.do("pull", "--at", 1)
    assert contents(at.workspace / "g") == {"f": b"reviewed\n", "new": b"reviewed\n"}


@both_modes
def test_a_deletion_of_the_sandbox_s_own_copy_never_comes_home(project, mode):
    at = project({"build/x": "0\n", "build/y": "0\n", "notes": "0\n"}, mode=mode)
    before = contents(at.workspace)
    populate(at.workspace, {".hermitignore": "build\nnotes\n"})
    at.sync()
    at.shell("rm build/x notes")
    at.sync()
    (at.workspace / ".hermitignore").unlink()
    at.do("pull")
    assert contents(at.workspace) == before


def test_the_history_alone_serves_a_pull_and_its_undo(rig, project, sandbox):
    at = project({"a": "0\n", "same": "0\n"})
    before = contents(at.workspace)
    at.shell("echo 1 > a")
    first = contents(sandbox.root)
    at.shell("echo 2 > a; echo 2 > b")
    second = contents(sandbox.root)
    at.unmount()
    assert "--at 2" in at.do("pull", check=False).stderr
    assert "mount it again" in at.do("undo", check=False).stderr
    at.do("pull", "--at", 1, "--to", copy := rig.folder() / "copy")
    assert (contents(copy), contents(at.workspace)) == (first, before)

    rig.hermitfs("recreate", sandbox.source, "--discard")
    at.do(*shlex.split(re.search("`hermitfs (.*)` brings", at.do("diff").stderr)[1]))
    assert contents(at.workspace) == second
    at.do("undo")
    assert contents(at.workspace) == before


@pytest.mark.link(rtt_ms=20)
def test_an_agent_s_write_just_before_a_command_is_one_step(project):
    at = project({"a": "0\n"}, "--agent-writes", mode="mirror")
    append(at / "a", "1\n")
    at.shell("echo 1 > b")
    assert [step["kind"] for step in at.steps()] == ["agent", "command"]


@pytest.mark.parametrize(("mode", "command"), [("remote", ["pull"]), ("mirror", ["undo", "--to", "0"])])
def test_what_a_kill_cut_short_can_be_run_again_and_undone(rig, project, mount, sandbox, mode, command):
    at = project({f"f{n:03}": "0\n" for n in range(80)}, mode=mode)
    before = contents(at.workspace)
    at.shell("for f in *; do echo 1 >> $f; done")
    at.sync()
    daemon, first = at.status()["pid"], at.workspace / "f000"
    size = first.stat().st_size
    running = rig.start(rig.binary, *command, cwd=at.workspace)
    while first.stat().st_size == size and running.poll() is None:
        pass
    kill([daemon])
    wait_until(lambda: running.poll() is not None)
    mount(mode=mode, workspace=at.workspace, at=at.path)
    at.do(*command)
    if mode == "remote":
        at.do("undo", "--to", 1)
    assert contents(at.workspace) == before
    at.do("pull")
    assert contents(at.workspace) == contents(sandbox.root)


def test_the_quota_keeps_a_version_that_the_workspace_no_longer_has(project):
    text = "".join(f"{os.urandom(32).hex()}\n" for _ in range(8000))
    at = project({"a": f"first\n{text}last\n"}, "--undo-quota", 2)
    (at.workspace / "a").write_text(f"host\n{text}last\n")
    at.shell("for n in 1 2 3 4 5 6 7 8; do head -c 250000 /dev/urandom > filler$n; done")
    assert at.sync(check=False).returncode == 1
    at.shell("rm filler*; sed -i s/last/sandbox/ a")
    at.do("pull")
    assert (at.workspace / "a").read_text() == f"host\n{text}sandbox\n"
