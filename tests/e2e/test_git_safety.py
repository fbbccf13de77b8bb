"""The host's git runs nothing that a sandbox chose, and no route brings git metadata to the host."""

import os
import re

import pytest

from rig import contents, populate

pytestmark = pytest.mark.backends("local", "ssh")

PRELUDE = """
export GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@b GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@b
git() { command git -c protocol.file.allow=always "$@"; }
repo() { git init -q "$1"; echo one > "$1/file"; git -C "$1" add file; git -C "$1" commit -qm one; }
arm() { git config -f "$1" core.fsmonitor "touch $CANARY; false"; }
"""

# Each sets a trap, which `git ARGUMENTS status` in the root springs.
TRAPS = {
    "config": ("repo .; arm .git/config", []),
    "bare repository": ("repo a; mv a/.git data; arm data/config", ["--git-dir=data", "--work-tree=a"]),
    "submodule": ("repo .; repo lib; git submodule -q add ./lib sub; arm .git/modules/sub/config", []),
    "embedded submodule": ("repo .; repo sub; git add sub; arm sub/.git/config", []),
    "git file": ("repo .; mv .git data; echo 'gitdir: data' > .git; arm data/config", []),
    "include": ("repo .; arm notes; git config include.path ../notes", []),
    "conditional include": ("repo .; arm notes; git config 'includeIf.onbranch:*.path' ../notes", []),
    "commondir": ("repo .; cp -r .git data; echo ../data > .git/commondir; arm data/config", []),
    "config.worktree": ("repo .; git config extensions.worktreeConfig true; arm .git/config.worktree", []),
    "linked config": ("repo .; arm .git/config; mv .git/config notes; ln -s ../notes .git/config", []),
    "hard-linked config": ("repo .; arm .git/config; ln .git/config notes", []),
    "linked .git": ("repo .; arm .git/config; mv .git data; ln -s data .git", []),
    "filter": (
        "repo .; echo '* filter=x' > .gitattributes; touch -d yesterday file;"
        'git config filter.x.clean "touch $CANARY; cat"',
        [],
    ),
}
HOOK = 'printf "#!/bin/sh\\ntouch $CANARY\\n" > "$hook"; chmod +x "$hook"; touch -d yesterday file'


@pytest.fixture
def canary(rig):
    return rig.root / "canary"


@pytest.fixture
def build(canary):
    return lambda at, script: at.shell(f"CANARY={canary}\n{PRELUDE}\n{script}")


def read_all_but_git(at):
    """Fills the kernel's caches through the harmless names first."""
    for path in at.path.glob("[!.]*"):
        if path.is_file():
            path.read_bytes()


def assert_the_trap_was_real(rig, sandbox, canary, *arguments):
    rig.run("git", *arguments, "status", cwd=sandbox.root, check=False)
    assert canary.exists()


@pytest.mark.backends("local")
@pytest.mark.parametrize("trap", TRAPS)
def test_git_status_springs_no_trap(rig, mount, sandbox, build, canary, trap):
    script, arguments = TRAPS[trap]
    at = mount()
    build(at, script)
    read_all_but_git(at)
    rig.run("git", *arguments, "status", cwd=at.path, check=False)
    assert not canary.exists()
    assert at.status()["git_refusals"]
    assert_the_trap_was_real(rig, sandbox, canary, *arguments)


def test_nor_from_a_repository_of_the_host_that_holds_the_mount(rig, mount, build, canary):
    parent = rig.folder("parent")
    (parent / "sub").mkdir()
    at = mount(at=parent / "sub")
    build(at, "repo .")
    rig.run("sh", "-ec", "git init -q; git add sub; git commit -qm one; git status", cwd=parent)
    build(at, "arm .git/config")
    rig.run("git", "status", cwd=parent, check=False)
    assert not canary.exists()
    assert "core.fsmonitor" in rig.hermitfs("status", at.path).stdout


def test_a_config_that_changes_after_the_check_is_not_read(mount, build):
    at = mount()
    build(at, "repo .")
    before = (at / ".git/config").read_bytes()
    with (at / ".git/config").open("rb", buffering=0) as opened:
        build(at, "arm .git/config; cat .git/config > notes; cat notes > .git/config")
        assert opened.read() == before
    assert b"fsmonitor" not in (at / ".git/config").read_bytes()
    build(at, "git config --unset core.fsmonitor")
    assert (at / ".git/config").read_bytes() == before


def test_a_config_that_was_cached_before_its_folder_became_a_repository(mount, build):
    at = mount()
    build(at, "mkdir data; arm data/config")
    assert "fsmonitor" in (at / "data/config").read_text()
    build(at, "mkdir data/objects data/refs")
    assert (at / "data/objects").exists()
    assert (at / "data/refs").exists()
    build(at, "rmdir data/objects data/refs")
    with pytest.raises(PermissionError):
        (at / "data/config").read_text()


@pytest.mark.backends("local")
@pytest.mark.parametrize("flip", ["ln -sfn $to next; mv -T next data", "rm -rf data; cp -r $to data"])
def test_a_repository_that_is_swapped_while_git_reads_it(rig, mount, sandbox, build, canary, flip):
    at = mount()
    build(at, "repo .; mv .git real; mkdir plain; cp real/config real/index plain; arm plain/config")
    script = f"until [ -e stop ]; do for to in real plain; do {flip}; done; done"
    flipper = rig.start("sh", "-c", script, cwd=sandbox.root)
    rig.run("sh", "-c", "for _ in $(seq 300); do git --git-dir=data --work-tree=. status; done; true", cwd=at.path)
    (sandbox.root / "stop").touch()
    flipper.wait()
    assert not canary.exists()


@pytest.mark.backends("local")
@pytest.mark.parametrize("options", [[], ["-o", "exec"]])
@pytest.mark.parametrize(
    "script",
    [
        f"hook=.git/hooks/post-index-change; {HOOK}",
        f"hook=tool; {HOOK}; ln tool .git/hooks/post-index-change",
        f"hook=tool; {HOOK}; ln -s ../../tool .git/hooks/post-index-change",
        f"hook=post-index-change; {HOOK}; rm -r .git/hooks; ln -s .. .git/hooks",
    ],
    ids=["file", "hard link", "symlink", "linked folder"],
)
def test_hooks_do_not_run(rig, mount, sandbox, build, canary, options, script):
    at = mount(*options)
    build(at, f"repo .; {script}")
    read_all_but_git(at)
    rig.run("git", "status", cwd=at.path)
    assert not canary.exists()
    os.utime(sandbox.root / "file", (0, 0))
    assert_the_trap_was_real(rig, sandbox, canary)


@pytest.mark.backends("local")
@pytest.mark.parametrize(
    "script",
    [
        "echo gitdir: {host}/.git > .git",
        "echo gitdir: ../{host.name}/.git > .git",
        "repo .; echo {host}/.git > .git/commondir",
        "repo .; echo {host}/.git/objects > .git/objects/info/alternates",
        "repo .; git config core.worktree {host}",
    ],
)
def test_git_is_not_led_to_the_hosts_files(rig, mount, build, script):
    host = populate(rig.folder("host"), {"private": "the host's own"})
    blob = rig.run("sh", "-ec", "git init -q; git hash-object -w private", cwd=host).stdout.strip()
    at = mount()
    build(at, script.format(host=host))
    assert rig.run("git", "cat-file", "-p", blob, cwd=at.path, check=False).stdout == ""
    assert "private" not in rig.run("git", "status", cwd=at.path, check=False).stdout


def test_ordinary_repositories_need_no_flag(rig, mount, build):
    at = mount()
    build(
        at,
        """repo lib; git clone -q lib app; git clone -q --bare lib lib.git; git clone -q --shared lib borrower
        cd app; git submodule -q add ../lib deep/lib; git commit -qm two; git worktree add -q ../side""",
    )
    for folder in ("lib", "app", "app/deep/lib", "side", "borrower"):
        assert rig.run("git", "status", "--porcelain", cwd=at / folder).stdout == ""
        assert "one" in rig.run("git", "log", "--format=%s", cwd=at / folder).stdout
    script = """git checkout -qb fix/config; git config user.name Someone; git commit -q --allow-empty -m three
        git worktree add -q ../host-side; git -C ../host-side status; git worktree prune; git -C ../side status
        git push -q ../lib.git HEAD; git gc -q; git fsck"""
    rig.run("sh", "-ec", script, cwd=at / "app")
    assert build(at, "git -C lib.git log -1 --format=%an fix/config").stdout == "Someone\n"


@pytest.mark.backends("ssh")
def test_a_hidden_key_outlives_the_hosts_edits(rig, mount, build):
    at = mount()
    build(at, "repo .; git config core.hooksPath .husky/_; git config alias.a one; git config alias.b two")
    script = """git config core.hooksPath || git config user.name Someone; git config alias.b three
        git remote add up ../up; git remote remove up; git commit -q --allow-empty -m two; git log --format=%an"""
    assert rig.run("sh", "-ec", script, cwd=at.path).stdout == "Someone\na\n"
    kept = build(at, "for key in core.hooksPath alias.a alias.b user.name; do git config --get-all $key; done")
    assert kept.stdout == ".husky/_\none\nthree\nSomeone\n"


@pytest.mark.backends("ssh")
def test_mercurial_runs_no_hook_of_the_sandboxs(rig, mount, sandbox, canary):
    at = mount()
    rig.run("hg", "init", cwd=sandbox.root)
    (sandbox.root / ".hg/hgrc").write_text(f"[ui]\nusername = Someone\n[hooks]\npre-config = touch {canary}\n")
    at.sync()
    assert rig.run("hg", "config", "ui.username", cwd=at.path).stdout == "Someone\n" and not canary.exists()
    rig.run("hg", "config", "ui.username", cwd=sandbox.root)
    assert canary.exists()


def test_trust_git_lifts_the_check(rig, mount, build, canary):
    at = mount("--trust-git")
    build(at, "repo .; arm .git/config")
    rig.run("git", "status", cwd=at.path)
    assert canary.exists()


# It is laid out in a folder that never crosses, since a sync may fairly bring a repository that is only half made.
# A background scan leaves very young files for later, which has the same effect.
PLANTING = """
mkdir .aws; cd .aws
mkdir -p nested file upper renamed/x links; repo nested; echo 'gitdir: ../data' > file/.git
repo lib; cp -r lib/.git upper/.GIT; cp -r lib/.git data; rm -rf lib/.git
mkdir linked; echo 'ref: refs/heads/x' > linked/HEAD; echo ../data > linked/commondir; arm linked/config.worktree
arm renamed/x/config; mv renamed/x renamed/.git
ln -s ../.git/config links/config; ln -s ../data/config links/bare; ln -s ../.hermitignore links/rules
sleep .3; mv ./* ..; cd ..; rmdir .aws
echo '!*' > .hermitignore; mkdir -p .git/hooks; echo planted > .git/hooks/pre-commit; echo done > ordinary
"""


def assert_only_ordinary_files(folder, but=()):
    found = {name for name in contents(folder) if not name.startswith(but)}
    assert found == {"ordinary", "nested/file", "lib/file"}
    assert not [path for path in folder.rglob("*") if path.is_symlink()]


def test_sync_brings_no_git_metadata(rig, mount, build):
    workspace = rig.folder("workspace")
    rig.run("git", "init", "-q", cwd=workspace)
    at = mount(mode="mirror", workspace=workspace)
    before = contents(workspace / ".git")
    build(at, PLANTING)
    assert_only_ordinary_files(workspace, but=".git/")
    assert contents(workspace / ".git") == before


def test_pull_brings_no_git_metadata(rig, mount, build):
    at = mount()
    build(at, PLANTING)
    destination = rig.folder("pulled")
    rig.hermitfs("pull", at.path, "--to", destination)
    pulled = {name for name in contents(destination) if re.match("ordinary|nested|lib", name)}
    assert pulled == {"ordinary", "nested/file", "lib/file"}
    assert not re.search(r"(?i)\.git|config|HEAD|hermitignore", " ".join(map(str, destination.glob("**/*"))))


@pytest.mark.parametrize("second_by", ["sandbox", "mount"])
def test_a_repository_built_by_steps_never_becomes_whole_on_the_host(mount, build, second_by):
    at = mount(mode="mirror")
    build(at, "mkdir -p data/objects; echo 'ref: refs/heads/x' > data/HEAD; arm data/config")
    assert (at.workspace / "data/objects").is_dir()
    if second_by == "sandbox":
        build(at, "mkdir data/refs")
        build(at, "rmdir data/objects")
    else:
        with pytest.raises(PermissionError):
            (at / "data/refs").mkdir()
    assert not {"objects", "refs"} <= set(os.listdir(at.workspace / "data"))


def test_the_mirror_mount_is_no_way_around_the_rules(rig, mount):
    files = {".git/config": "", ".env": "secret", "hooks/x": "", "app/.git/config": "", "plain/tasks.json": ""}
    workspace = populate(rig.folder("workspace"), files)
    before = contents(workspace)
    at = mount(mode="mirror", workspace=workspace)
    assert sorted(os.listdir(at.path)) == ["app", "hooks", "plain"]
    assert not (at / ".env").exists() and not (at / ".git/config").exists()
    for attempt in (
        "echo x > .env",
        "echo x >> hooks/x",
        "echo '!*' > .hermitignore",
        "chmod +x hooks/x",
        "ln hooks/x alias",
        "rm hooks/x",
        "git init -q plain",
        "mkdir plain/.GIT",
        "mv -T plain .git; mv -T .git plain",
        "mv plain .vscode; mv .vscode plain",
        "mv app other",
        "ln -s .git/config alias",
    ):
        rig.run("sh", "-c", attempt, cwd=at.path, check=False)
        at.sync("--accept-deletes", check=False)
        assert contents(workspace) == before and not os.path.lexists(workspace / "alias"), attempt
    assert not os.access(workspace / "hooks/x", os.X_OK) and os.listdir(workspace / "plain") == ["tasks.json"]

    (at / ".env").unlink()
    (workspace / ".hermitignore").write_text("!.env\nplain/\n")
    at.sync(check=False)
    assert (at / ".env").read_text() == "secret"
    (at / "plain/tasks.json").write_text("the sandbox's")
    assert (workspace / "plain/tasks.json").read_text() == ""
