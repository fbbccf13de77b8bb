"""Mirror mode: which folders may be mirrored, and what may not cross."""

import os

import pytest

from rig import Mount, contents, populate
from rig.mirroring import paths

pytestmark = pytest.mark.backends("ssh")


@pytest.mark.parametrize("remote", ["alias/workspace", "alias/workspace/inner", "alias"])
def test_overlapping_roots_are_refused(rig, sandbox, remote):
    host = populate(rig.folder("outer") / "workspace", {"file": "x", "inner/other": "y"})
    ((other := rig.folder("other")) / "alias").symlink_to(host.parent)
    source, options = f"box:{other}/{remote}", [*sandbox.options, "--mode", "mirror", "--workspace", host]
    refused = rig.hermitfs("mount", source, rig.folder("mnt"), *options, check=False)
    assert refused.returncode == 1 and "one lies in the other" in refused.stderr
    assert contents(host.parent) == {"workspace/file": b"x", "workspace/inner/other": b"y"}


def test_the_root_and_the_home_are_refused(rig, sandbox):
    for workspace in ("/", rig.home):
        options = [*sandbox.options, "--mode", "mirror", "--workspace", workspace]
        refused = rig.hermitfs("mount", sandbox.source, rig.folder("mnt"), *options, check=False)
        assert refused.returncode == 1 and "project's folder" in refused.stderr
    assert not sandbox.root.exists()


def test_the_rules(mirror, sandbox):
    at = mirror({".env": "secret", ".env.example": "x", "sub/.git/config": "x", "hooks/run": "host"})
    assert sorted(contents(sandbox.root)) == [".env.example", "hooks/run"]
    assert paths(at, "left_out") == [".env", "sub/.git"] and "!" in at.status()["sync"]["left_out"][0]["reason"]
    before = contents(at.workspace)
    told = at.shell("echo x | tee .env .bashrc hooks/run .hermitignore").stderr
    assert contents(at.workspace) == before
    assert paths(at, "held") == [".bashrc", ".hermitignore", "hooks/run"]
    (held,) = (line for line in told.splitlines() if "held" in line)
    assert "held: .bashrc, hooks, .hermitignore: " in held and held.endswith(" -- .bashrc hooks")
    assert at.sync().stderr == ""

    (sandbox.root / ".hermitignore").unlink()
    (at.workspace / ".hermitignore").write_text("!.bashrc\n")
    at.sync()
    assert (at.workspace / ".bashrc").read_text() == "x\n"


def test_no_route_brings_git_metadata_or_an_escaping_link(rig, mirror, sandbox):
    at = mirror({"half/objects/x": "x", "plain/file": "x"})
    (at.workspace / "out").symlink_to(rig.folder("outside"))
    at.shell("mkdir becomes; echo x > becomes/config")
    at.unmount()  # a repository's first files are ordinary ones, and would flow while git is still making it
    rig.run(
        "sh",
        "-ec",
        "git init -q nested; git init -q --bare innocent; mkdir file upper; echo 'gitdir: ../innocent' > file/.git;"
        "mkdir upper/.GIT; echo x > upper/.GIT/config; mv becomes .git;"
        "mkdir half/REFS; echo x > half/HEAD; echo x > half/config;"
        "mkdir work; echo x > work/HEAD; echo .. > work/commondir;"
        "ln -s .git/hooks hooks-link; ln -s innocent/config config-link; ln -s /etc/passwd absolute;"
        "ln -s ../.. plain/climbing; ln -s plain/../.. winding; ln -s out/file through; ln -s plain .vscode;"
        'ln -s "$PWD/plain/file" inside',
        cwd=sandbox.root,
    )
    at = Mount(rig, sandbox, mode="mirror", workspace=at.workspace)
    assert sorted(contents(at.workspace)) == ["half/objects/x", "plain/file"]
    links = {str(path.relative_to(at.workspace)) for path in at.workspace.rglob("*") if path.is_symlink()}
    assert links == {"out", "inside"} and os.readlink(at.workspace / "inside") == "plain/file"
    assert at.sync().stderr == ""


def test_a_later_link_does_not_make_an_earlier_one_escape(rig, mirror):
    at = mirror({"tools/plain": "x", "other/plain": "x"})
    (at.workspace / "tools/out").symlink_to(populate(rig.folder("outside"), {"private": "x"}))
    at.shell("ln -s later/out/private early; ln -s other harmless")
    assert "by way of tools/out" in at.shell("ln -s tools later").stderr
    assert not (at.workspace / "early").exists() and (at.workspace / "harmless/plain").exists()


def test_objects_and_refs_are_source_until_there_is_a_head(mirror):
    at = mirror({"lib/objects/a": "a", "lib/refs/b": "b"})
    assert at.shell("echo x > lib/new").stderr == "" and (at.workspace / "lib/new").exists()
    assert "held: lib: version control metadata" in at.shell("echo x > lib/HEAD").stderr


def test_a_refusal_is_forgotten_with_its_path(rig, mirror):
    at = mirror()
    (at.workspace / "out").symlink_to(rig.folder("outside"))
    assert "held: link" in at.shell("ln -s out/file link").stderr
    at.shell("rm link")
    (at.workspace / "out").unlink()
    at.shell("ln -s out/file link")
    assert (at.workspace / "link").is_symlink()


def test_a_read_only_mirror_brings_nothing_down(mirror):
    at = mirror({"file": "host"}, "--read-only")
    at.shell("echo x > file; echo x > new")
    assert contents(at.workspace) == {"file": b"host"} and paths(at, "held") == ["file", "new"]
