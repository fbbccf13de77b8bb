"""What stays on each side by default, and what the sandbox can do about that."""

import json
import os
import re
import shlex
import shutil

import pytest

from rig import Mount, contents, populate
from rig.mirroring import paths

pytestmark = pytest.mark.backends("ssh")


def repository(rig, files, tracked=""):
    workspace = populate(rig.folder("workspace"), files)
    rig.run("sh", "-ec", f"git init -q; git add .gitignore; git add -f -- {tracked}", cwd=workspace)
    return workspace


def outside_git(root):
    return {name for name in contents(root) if not name.startswith(".git/")}


def test_what_git_ignores_stays_home_unless_it_is_tracked(rig, mount, sandbox, mode):
    crossing = {".gitignore": "dist/\n", "web/.gitignore": "local\n", "dist/kept": "", "test.key": "", "local": ""}
    staying = dict.fromkeys(["dist/out", "web/local", "tls.key", "env/pyvenv.cfg", "env/lib", "node_modules/a"], "")
    mount(mode=mode, workspace=repository(rig, crossing | staying, "dist/kept test.key"))
    assert outside_git(sandbox.root) == set(crossing)


def test_each_side_builds_its_own_and_nothing_is_deleted(rig, mount, sandbox):
    files = {".gitignore": "", "env/pyvenv.cfg": "host", "out/a": "host", "notes.md": "host"}
    at = mount(mode="mirror", workspace=repository(rig, files, "notes.md"))
    told = at.shell(
        """mkdir -p env new/cache app/build; echo sandbox | tee env/pyvenv.cfg new/cache/CACHEDIR.TAG app/build/x
        echo build > app/.gitignore; printf 'out\\n*.md\\n' > .gitignore; echo edited > notes.md"""
    ).stderr
    assert len(told.splitlines()) == 1 and "left out: " in told
    expected = files | {".gitignore": "out\n*.md\n", "app/.gitignore": "build\n", "notes.md": "edited\n"}
    assert {name: (at.workspace / name).read_text() for name in outside_git(at.workspace)} == expected

    shutil.rmtree(at.workspace / "out")
    at.sync()
    assert (sandbox.root / "out/a").read_text() == "host" and "out" in paths(at, "left_out")
    (at.workspace / "app/.gitignore").write_text("")
    at.sync()
    assert (at.workspace / "app/build/x").exists()


def test_no_edit_by_the_sandbox_sends_a_file_up(rig, mount, sandbox):
    secrets = ["a.txt", "conf/b.txt", "web/c.txt", "lib/d.txt", "env/pyvenv.cfg", "env/e"]
    files = {".gitignore": "a.txt\n/conf/b.txt\nd.txt\nlater\n", "web/.gitignore": "c.txt", "lib/x": "", "conf/x": ""}
    workspace = repository(rig, files | dict.fromkeys(secrets, "secret"))
    at = mount(mode="mirror", workspace=workspace)
    at.shell("echo '!d.txt' > lib/.gitignore; mv conf moved; mkdir env; touch env/e")
    at.shell("echo '# nothing' > .gitignore; rm web/.gitignore")
    assert (workspace / ".gitignore").read_text() == "# nothing\n" and not (workspace / "web/.gitignore").exists()
    populate(workspace, {"later": "secret", ".gitignore": "# nothing\n*.o\n"})
    at.sync()
    assert b"secret" not in contents(sandbox.root).values() and not os.path.exists(at / "a.txt")

    at.unmount()
    rig.hermitfs("recreate", sandbox.source, *sandbox.options, "--force", "--discard")
    at = Mount(rig, sandbox, workspace=workspace)
    assert b"secret" not in contents(sandbox.root).values() and (sandbox.root / "lib/x").exists()


def test_no_pulled_edit_lets_push_send_a_file_and_its_hints_work(rig, mount, sandbox):
    files = {".gitignore": "local\n*.log\n", "local": "HOST", "lib/a.log": "HOST", "lib/b": ""}
    at = mount(workspace=repository(rig, files, "lib/b"))
    at.shell("echo > .gitignore; echo '!*.log' > lib/.gitignore; mkdir .github; echo ci > .github/ci")
    hint = rig.hermitfs("pull", at.path).stderr.partition("to accept: hermitfs ")[2].splitlines()[0]
    assert (at.workspace / ".gitignore").read_text() == "\n" and not (at.workspace / ".github").exists()
    rig.hermitfs(*shlex.split(hint))
    assert (at.workspace / ".github/ci").read_text() == "ci\n"
    rig.hermitfs("push", at.path)
    assert b"HOST" not in contents(sandbox.root).values()

    allow = re.search("add `(.*)` to .hermitignore and run: hermitfs push", at.result.stderr)[1]
    (at.workspace / ".hermitignore").write_text(allow)
    rig.hermitfs("push", at.path)
    assert [name for name, text in contents(sandbox.root).items() if text == b"HOST"] == [allow.lstrip("!/")]


def test_explain_shows_the_mounts_settings_and_a_paths_rule(rig, mount, sandbox):
    workspace = repository(rig, {".gitignore": "# output\ndist/\n", "dist/kept": "", "src/a": ""}, "dist/kept")
    at = mount("--read-only", mode="mirror", workspace=workspace)
    for operand in (sandbox.source, at.path, workspace):
        report = json.loads(rig.hermitfs("explain", operand, "--json").stdout)
        shown = [report["settings"][name]["value"] for name in ("mode", "workspace", "read-only")]
        assert shown == ["mirror", str(workspace), True] and report["recreate_needed"] is None

    asked = ["../dist/out", "../dist/kept", ".github/ci.yml", "../.hermitignore"]
    found = json.loads(rig.hermitfs("explain", "--json", "--", *asked, cwd=at / "src").stdout)["paths"]
    assert [entry["class"] for entry in found] == ["own", "free", "held", "protected"]
    assert "line 2 of .gitignore" in found[0]["reason"] and "tracks" in found[1]["reason"]
    (workspace / ".hermitignore").write_text("".join(f"{entry['allow']}\n" for entry in found if entry["allow"]))
    for path in ("dist/out", "src/.github/ci.yml"):
        assert "crosses both ways" in rig.hermitfs("explain", workspace / path).stdout
