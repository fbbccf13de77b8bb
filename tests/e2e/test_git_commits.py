"""The sandbox's own repository, and commits on their way between it and the host's."""

import os
import shutil
import subprocess

import pytest

from rig import contents, populate, wait_until

pytestmark = pytest.mark.backends("ssh")

FIRST = "git init -qb main; git add -A; git commit -qm first"


@pytest.fixture
def host(rig):
    """Runs a script on the host, with git-remote-hermitfs in PATH, and returns its stdout."""
    path = f"{rig.binary.resolve().parent}:{os.environ['PATH']}"
    return lambda folder, script: rig.run("sh", "-ec", script, cwd=folder, env={"PATH": path}).stdout


@pytest.fixture
def project(rig, host):
    def made(files, script=FIRST):
        folder = populate(rig.folder("project"), files)
        host(folder, script)
        return folder

    return made


def pull(at, *arguments, **options):
    return at.rig.hermitfs("pull", at.path, "--commits", *arguments, **options)


def all_objects(root):
    """The content of every object in a repository, reachable or not."""
    batch = ["git", "-C", root, "cat-file", "--batch-all-objects", "--batch"]
    return subprocess.run(batch, capture_output=True, check=True).stdout


def test_three_commits_come_home_beside_husky_and_a_venv(mount, sandbox, mode, project, host):
    files = {
        ".gitignore": "node_modules\n",
        ".husky/pre-commit": "true\n",
        "a": "old\n",
        "gone": "g",
        "b": "b\n",
    }
    folder = project(files)
    host(
        folder,
        "echo 1 > a; git commit -qam second; git remote add origin /nowhere; git config core.hooksPath .husky/_; "
        "git config user.name 'Ann \"A\" O;'; echo s > a; git stash -q; echo mine >> b",
    )
    at = mount(mode=mode, workspace=folder)

    seen = at.shell("git rev-parse HEAD; git branch --show-current; git config --local user.name; git status -s")
    assert seen.stdout == host(folder, "git rev-parse HEAD") + 'main\nAnn "A" O;\n M b\n'
    assert at.shell("git remote; git stash list; git rev-list --count --all; ls .git/hooks").stdout == "1\n"
    assert b"old\n" not in all_objects(sandbox.root)
    assert at.status()["git"] == {"built": True, "branch": "main", "waiting": [], "problem": ""}

    made = at.shell(
        "mkdir -p .husky/_ node_modules .venv; touch node_modules/x .venv/pyvenv.cfg; echo '*' > .husky/_/.gitignore; "
        "printf '#!/bin/sh\\ntouch \"$PWD/../hook-ran\"' > .husky/_/post-commit; chmod +x .husky/_/*; "
        "git config core.hooksPath .husky/_; "
        "echo 2 >> a; git commit -qm one a; mkdir d; echo n > d/new; git add -A -- . :!b; git commit -qm two; "
        "git rm -q gone; git commit -qm three; git rev-parse HEAD"
    ).stdout
    assert at.status()["git"]["waiting"] == ["main"]
    assert "pull --commits" in at.rig.hermitfs("status", at.path).stdout
    assert "would move by 3 commits" in pull(at, "--dry-run").stdout
    assert at.status()["git"]["waiting"] == ["main"]

    assert "moved by 3 commits" in pull(at).stdout
    assert host(folder, "git rev-parse HEAD; git status -s; git fsck --no-dangling") == made + " M b\n"
    assert (folder / "b").read_text() == "b\nmine\n" and not (folder / ".husky/_").exists()
    assert not any(path.stat().st_mode & 0o002 for path in (folder / ".git").rglob("*"))
    assert at.status()["git"]["waiting"] == []
    assert "commits" not in at.unmount().stderr


@pytest.mark.parametrize(
    ("shape", "script"),
    [
        ("worktree", "git worktree add -qb topic ../other"),
        ("detached", "git clone -q . ../other; git -C ../other checkout -q --detach"),
        ("unborn", "git init -qb trunk ../other; echo a > ../other/a"),
        ("shallow", "git clone -q --depth 1 file://$PWD ../other"),
        (
            "partial",
            "git config uploadpack.allowFilter true; git clone -q --filter=blob:none --sparse file://$PWD ../other",
        ),
        ("sha256", "git init -q --object-format=sha256 ../other; cd ../other; echo a > a; git add a; git commit -qm a"),
    ],
)
def test_each_kind_of_repository(mount, project, host, shape, script):
    top = project(
        {"origin/a": "a\n", "origin/deep/b": "b\n"}, f"cd origin; {FIRST}; git commit -qm 2 --allow-empty; {script}"
    )
    folder = top / "other"
    at = mount(mode="mirror", workspace=folder)
    describe = "git rev-parse -q --verify HEAD || :; git branch --show-current; git status -s"
    assert at.shell(describe).stdout == host(folder, describe)
    made = at.shell(f"echo more >> a; git add -A; git commit -qm work; git gc -q; {describe}").stdout
    pull(at)
    assert host(folder, describe) == made
    assert host(folder, "git show --format= --name-status") == ("A\ta\n" if shape == "unborn" else "M\ta\n")


def test_no_byte_of_a_tracked_path_that_stays_home_goes_up(mount, sandbox, project, host):
    folder = project({".hermitignore": "/private\n", ".env": "SECRET-1", "private/notes": "SECRET-2", "a": "a\n"})
    at = mount(mode="mirror", workspace=folder)
    at.shell(
        'test -z "$(git status -s; git diff)"; echo b >> a; git stash -q; git stash pop -q; git log -p --stat; '
        "git show; git checkout -qb side; git checkout -q main; echo own > .env; git add -A; git commit -qam work; "
        "git reset -q --hard; git gc -q --prune=now; git fsck"
    )
    pull(at)
    assert host(folder, "git show --format= --name-status; git status -s") == "M\ta\n"

    # The host's new commits come without such contents too, when followed, pushed, or sent as history.
    host(folder, "echo SECRET-3 > .env; echo SECRET-4 > private/new; echo c > c; git add -A; git commit -qm host")
    assert at.shell("git log -1 --format=%s; git status -s").stdout == "host\n"
    host(
        folder,
        f"git switch -qc x; echo SECRET-5 > .env; git commit -qam x; git switch -q main; "
        f"git push -q hermitfs::{at.path} x",
    )
    assert at.shell("git log -1 --format=%s x; git gc -q").stdout == "x\n"
    assert b"SECRET" not in all_objects(sandbox.root)

    # A commit can name what the sandbox never had.
    at.shell(
        "git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:.env),taken; "
        "git update-index --skip-worktree taken; git commit -qm taken"
    )
    assert "stays on the host" in pull(at, check=False).stderr
    assert host(folder, "git log -1 --format=%s") == "host\n" and not (folder / "taken").exists()


def test_history_goes_up_when_asked_for(mount, sandbox, project, host):
    folder = project(
        {"a": "a", ".env": "SECRET"}, f"{FIRST}; git mv .env old; git commit -qm 2; git rm -q old; git commit -qm 3"
    )
    mount(workspace=folder).unmount()
    (folder / ".hermitignore").write_text("!/.git\n")
    for _ in ("an existing repository", "a new one"):
        at = mount(workspace=folder)
        assert (
            at.shell("git log --format=%s; git gc -q; git rev-parse --is-shallow-repository").stdout
            == "3\n2\nfirst\nfalse\n"
        )
        assert b"SECRET" not in all_objects(sandbox.root)
        at.unmount()
        shutil.rmtree(sandbox.root)


def test_a_subfolder_keeps_the_rest_at_home(mount, sandbox, mode, project, host):
    top = project({"OUTSIDE": "OUTSIDE", "apps/OUTSIDE-too": "x", "apps/web/a": "a\n"})
    at = mount(mode=mode, workspace=top / "apps/web")
    assert at.shell("git ls-files; git status -s").stdout == "a\n"
    at.shell("echo b >> a; git commit -qam one; echo n > new; git add new; git commit -qm two")
    host(top, f"git fetch -q hermitfs::{at.path} main")
    pull(at)
    assert host(top, "git rev-parse HEAD") == host(top, "git rev-parse FETCH_HEAD")
    assert host(top, "git diff --name-only HEAD~2; git status -s; git fsck") == "apps/web/a\napps/web/new\n"

    host(
        top, "echo 2 >> OUTSIDE; git commit -qam OUTSIDE; echo c >> apps/web/a; echo 3 >> OUTSIDE; git commit -qam both"
    )
    if mode == "remote":
        host(top, f"git push -q hermitfs::{at.path} main")
    assert at.shell("git log --format=%s; git status -s").stdout == "both\ntwo\none\nfirst\n"
    at.shell("sed -i s/c/d/ a; git commit -qam three")
    pull(at)
    assert (
        host(top, "git log -3 --format=%s; git diff --name-only HEAD~; git status -s")
        == "three\nboth\nOUTSIDE\napps/web/a\n"
    )
    assert b"OUTSIDE" not in all_objects(sandbox.root)


def test_what_would_be_checked_out_obeys_the_rules(rig, mount, mode, project, host):
    folder = project({"a": "a\n", ".gitignore": "local\n"})
    (folder / "local").write_text("the host's")
    first = host(folder, "git rev-parse HEAD")
    at = mount(mode=mode, workspace=folder)
    for name, script in {
        ".husky": "mkdir .husky; echo x > .husky/pre-commit",
        ".envrc": "echo x > .envrc",
        ".hermitignore": "echo '!*' > .hermitignore",
        "out": "ln -s ../../etc out",
        "local": "echo x > local",
    }.items():
        at.shell(f"git reset -q --hard {first.strip()}; {script}; git add -f {name}; git commit -qm bad")
        refused = pull(at, check=False)
        assert refused.returncode == 1 and f"  {name}: " in refused.stderr and "hermitfs/" in refused.stderr
        assert host(folder, "git rev-parse HEAD; git status -s") == first
        if name == ".husky":
            assert "+x\n" in host(rig.home, refused.stderr.partition("would come, run: ")[2].splitlines()[0])
    assert (folder / "local").read_text() == "the host's"

    made = at.shell(
        f"git reset -q --hard {first.strip()}; echo x > .envrc; git add .envrc; "
        "git commit -qm wanted; git rev-parse HEAD"
    ).stdout
    host(rig.home, pull(at, check=False).stderr.partition("To accept that, run: ")[2])
    assert host(folder, "git rev-parse HEAD; git status -s; cat .envrc") == made + "x\n"

    malformed = "tree $(git rev-parse HEAD^{tree})\\nauthor nobody\\n\\nbad\\n"
    at.shell(f'git update-ref HEAD $(printf "{malformed}" | git hash-object -w -t commit --literally --stdin)')
    assert "refused" in pull(at, check=False).stderr


def test_no_commit_tracks_or_replaces_a_file_of_the_hosts_own(mount, sandbox, mode, project, host):
    folder = project({".gitignore": "private/\nlocal\n", "app/a": "a\n"})
    own = {"private/notes": "HOST", "tls.key": "HOST", "app/local": "HOST", "local": ""}
    populate(folder, own)
    first = host(folder, "git init -q private; git rev-parse HEAD").strip()
    at = mount(mode=mode, workspace=folder)
    for told, script in {
        "private, where the host has a file": "echo x > private; git add private; rm private",
        "tls.key, where the host has a file": f"git update-index --add --cacheinfo 160000,{first},tls.key",
        "app, where the host has app/local": "mv app/a a; git rm -q --cached app/a; "
        "git update-index --add --cacheinfo 100644,$(git hash-object -w a),app; mv a app/a",
        ".gitignore ignore less": "git rm -q --cached .gitignore",
        "  local: git ignores it": "touch local; git add -f local",
    }.items():
        at.shell(f"git reset -q {first}; {script}; git commit -qm bad")
        assert told in pull(at, check=False).stderr
        assert host(folder, "git rev-parse HEAD").strip() == first
    at.sync()
    assert {name: (folder / name).read_text() for name in own} == own
    assert b"HOST" not in contents(sandbox.root).values()


def test_git_on_each_side_ignores_what_could_not_cross(mount, project, host):
    top = project({".gitignore": "*.log\n/apps/*/dist\n/a\n", "apps/web/w": "w\n"})
    populate(top, {".git/info/exclude": "scratch", "apps/web/py/pyvenv.cfg": ""})
    at = mount(mode="mirror", workspace=top / "apps/web")
    temporary = ".hermitfs-0123456789abcdef.tmp"
    made = f"mkdir dist py; touch a x.log dist/o scratch py/pyvenv.cfg {temporary}; git status -s"
    assert at.shell(made).stdout == "?? a\n"
    at.unmount()
    mount(mode="mirror", workspace=at.workspace).unmount()
    assert host(at.workspace, f"touch {temporary}; git status -s") == "?? a\n?? py/\n"
    assert (top / ".git/info/exclude").read_text() == "scratch\n.hermitfs-*.tmp\n"


def test_the_hosts_own_work_is_never_lost(mount, mode, project, host):
    folder = project({"a": "a\n", "b": "b\n"})
    at = mount(mode=mode, workspace=folder)
    host(folder, "echo staged > a; git add a; echo a > a; echo staged > b; git add b")
    made = at.shell("echo work > a; git commit -qm work a; git rev-parse HEAD").stdout
    assert "staged" in pull(at, check=False).stderr
    assert host(folder, "git show :a") == "staged\n"
    host(folder, "git restore --staged a")
    pull(at)
    assert host(folder, "git rev-parse HEAD; git status -s") == made + "M  b\n"

    made = at.shell("echo more >> a; git commit -qm more a; git rev-parse HEAD").stdout
    host(folder, "git commit -qm mine")
    assert at.shell("git rev-parse HEAD").stdout == made
    diverged = pull(at, check=False)
    [kept] = host(folder, "git for-each-ref --format='%(refname:short)' refs/remotes").split()
    assert diverged.returncode == 1 and kept in diverged.stderr
    assert host(folder, f"git rev-parse {kept}; git log -1 --format=%s") == made + "mine\n"


def test_commits_and_pull_agree_in_remote_mode(rig, mount, project, host):
    folder = project({"a": "1\n2\n3\n4\n5\n", "b": "b\n"})
    host(folder, "echo dirty > b")
    at = mount(workspace=folder)
    at.shell("sed -i s/1/one/ a; echo more >> b; git commit -qam work; echo later > uncommitted")
    host(folder, "sed -i s/5/five/ a")
    pull(at)
    assert host(folder, "git status -s; cat a b") == " M a\none\n2\n3\n4\nfive\ndirty\nmore\n"
    at.shell("sed -i s/one/ONE/ a")
    rig.hermitfs("pull", at.path)
    assert host(folder, "git status -s; head -1 a") == " M a\n?? uncommitted\nONE\n"


def test_a_mirror_follows_the_hosts_head(mount, project, host):
    folder = project({"a": "a\n"})
    at = mount(mode="mirror", workspace=folder)
    describe = "git rev-parse HEAD; git branch --show-current; git status -s"
    for step in (
        "echo 2 > a; git commit -qam 2; echo n > n; git add n; git commit -qm 3",
        "git commit -q --amend -m amended",
        "git switch -qc topic HEAD~; echo t > t; git add t; git commit -qm topic; echo dirty >> a",
    ):
        host(folder, step)
        assert at.shell(describe).stdout == host(folder, describe)

    at.shell("git switch -qc feature; git commit -qam feature")
    assert "git switch -c 'feature'" in pull(at).stderr
    host(folder, "git switch -qc feature")
    pull(at)
    assert host(folder, describe) == at.shell(describe).stdout


def test_fetch_and_push_reach_a_repository_that_was_there_before(rig, mount, sandbox, project, host):
    populate(sandbox.root, {"a": "a\n"})
    host(
        sandbox.root,
        f"{FIRST}; git config alias.kept status; git config user.name n; git config user.email n@localhost",
    )
    at = mount(workspace=project({"other": ""}))
    assert at.shell("git kept -s; git ls-files").stdout == "a\n"

    clone = rig.folder("clone")
    host(
        clone,
        f"git clone -q hermitfs::{at.path} .; echo b >> a; git commit -qam b; git tag -am v1 v1; "
        "git push -q origin main v1 main:spare",
    )
    assert (at / "a").read_text() == "a\nb\n"
    host(clone, "git push -q origin :spare")
    assert (
        at.shell("git describe; git branch; git status -s; git fsck; git commit -q --allow-empty -m c").stdout
        == "v1\n* main\n"
    )
    assert "fetch first" in host(clone, "git commit -q --allow-empty -m d; git push -q origin main 2>&1 || :")
    assert host(clone, "git fetch -q; git log -1 --format=%s origin/main") == "c\n"
    host(clone, "git push -q --force-with-lease origin main")
    assert at.shell("git log -1 --format=%s").stdout == "d\n"


def test_commits_outlive_their_sandbox(rig, mount, sandbox, project, host):
    folder = project({"a": "a\n"})
    mount(workspace=folder).unmount()
    assert "saved" not in rig.hermitfs("recreate", sandbox.source).stdout

    at = mount(workspace=folder)
    made = at.shell("echo b >> a; git commit -qam work; git rev-parse HEAD").stdout
    wait_until(lambda: any(made.strip() in refs.read_text() for refs in rig.state.rglob("git/packed-refs")))
    assert "have not come home, on main" in at.unmount().stderr
    shutil.rmtree(sandbox.root / ".git")
    said = rig.hermitfs("recreate", sandbox.source).stderr
    host(folder, said[said.index("git fetch") :].splitlines()[0])
    assert host(folder, "git rev-parse saved/main") == made


@pytest.mark.backends("crabbox")
@pytest.mark.parametrize("ending", ["idle", "expired"])
def test_commits_outlive_a_prune_and_an_expiry(rig, mount, sandbox, project, host, ending):
    folder = project({"a": "a\n"})
    at = mount("--prune-idle", "1s", workspace=folder)
    made = at.shell("echo b >> a; git commit -qam work; git rev-parse HEAD").stdout
    at.unmount()
    if ending == "idle":
        wait_until(lambda: rig.hermitfs("prune") and not sandbox.provider.machines())
    else:
        with sandbox.provider.lease() as lease:
            lease["expires"] = 1
        assert mount(workspace=folder).shell("git rev-parse HEAD").stdout == made
    (kept,) = rig.state.glob("saved/*.git")
    assert host(folder, f"git fetch -q hermitfs::{kept} main; git rev-parse FETCH_HEAD") == made


def test_submodules_and_lfs_are_named(mount, project):
    script = (
        f"git init -q lib; git -C lib add .; git -C lib commit -qm lib; {FIRST}; "
        "git config filter.lfs.clean 'echo pointer'; git add --renormalize big.bin; git commit -qm lfs --allow-empty"
    )
    at = mount(workspace=project({".gitattributes": "*.bin filter=lfs\n", "big.bin": "content", "lib/x": "x"}, script))
    assert "submodules (lib)" in at.result.stderr and "(big.bin)" in at.result.stderr
    assert at.shell("git status -s; cat big.bin lib/x").stdout == "contentx"


def test_a_host_without_git_still_mounts(rig, mount, project):
    folder = project({"a": "a"})
    programs = rig.folder("bin")
    for name in ("ssh", "sh", "fusermount3"):
        (programs / name).symlink_to(shutil.which(name))
    rig.env["PATH"] = str(programs)
    at = mount(workspace=folder)
    assert "git is not installed" in at.result.stderr and "git is not installed" in at.status()["git"]["problem"]
    assert os.listdir(at.path) == ["a"]
