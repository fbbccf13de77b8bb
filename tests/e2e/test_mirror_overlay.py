"""A mirror mount shows the tree that commands see: the host's files where they cross, and the sandbox's elsewhere."""

import errno
import fcntl
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import Mount, contents, kill, populate, wait_until
from rig.mirroring import drafts, paths

pytestmark = pytest.mark.backends("ssh")


def listed(root, *tests):
    return f"cd {root} && find . {' '.join(tests)} -printf '%p %y\\n' | sort"


def assert_one_tree(rig, at):
    assert at.shell(listed(".")).stdout == rig.run("sh", "-c", listed(at.path)).stdout
    assert drafts(at.workspace, at.sandbox.root) == []


def save(path, text):
    """As the Gateway's write tool does it."""
    temporary = path.with_name(".fs-safe-1234.tmp")
    with temporary.open("x") as file:
        file.write(text)
        file.flush()
        inode = os.fstat(file.fileno()).st_ino
        temporary.rename(path)
        assert os.fstat(file.fileno()).st_ino == inode
    assert path.stat().st_ino == inode


def test_new_entries_follow_a_gitignore_that_ignores_itself(rig, mirror):
    at = mirror({"a": "a"})
    at.shell("mkdir out; printf '*\\n!*.md\\n' >out/.gitignore")
    populate(at.path, {"out/new": "new", "out/sub/b": "b", "out/notes.md": "notes"})
    save(at / "out/saved", "saved")
    assert at.shell("cat out/new out/sub/b out/saved").stdout == "newbsaved"
    at.sync()
    assert contents(at.workspace) == {"a": b"a", "out/notes.md": b"notes"}
    assert_one_tree(rig, at)


def test_own_and_held_paths_are_the_sandboxs(rig, mirror):
    hosts = {".env": b"HOST", "node_modules/x/a.js": b"HOST", "hooks/old": b"old", "src/a": b"a", "crabbox.yaml": b"1"}
    at = mirror(hosts)
    assert sorted(os.listdir(at.path)) == ["crabbox.yaml", "hooks", "src"]
    at.shell("""echo BOX >.env; mkdir -p node_modules/y src/venv; echo y >node_modules/y/b.js; echo new >hooks/new
                echo >src/venv/pyvenv.cfg; ln -s .env secret; ln -s "$PWD/src/a" .inside; mkfifo src/pipe""")
    read = [(at / name).read_text() for name in (".env", "secret", "node_modules/y/b.js", "hooks/new", ".inside")]
    assert read == ["BOX\n", "BOX\n", "y\n", "new\n", "a"]
    assert_one_tree(rig, at)

    for name in (".env", "hooks/old", "crabbox.yaml", "src/venv/more", "src/.toolrc"):
        (at / name).write_text("mount")
    (at / "hooks/new").unlink()
    (at / "deep/er/node_modules/z").mkdir(parents=True)
    (at / "link").symlink_to("hooks/old")
    assert at.shell("cat .env link crabbox.yaml src/venv/more src/.toolrc").stdout == "mount" * 5
    assert_one_tree(rig, at)
    assert contents(at.workspace) == hosts
    assert {"hooks/old", "src/.toolrc"} <= set(paths(at, "held"))
    with pytest.raises(OSError, match="cross-device"):
        os.link(at / ".env", at / "copy")
    with (at / ".env").open() as first, (at / ".env").open("a") as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        fcntl.lockf(second, fcntl.LOCK_EX)
        with pytest.raises(BlockingIOError):
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_the_sandboxs_links_and_repositories_are_checked(mirror):
    at = mirror({".env": "HOST", "a": "a"})
    at.shell(f"""ln -s {at.workspace}/a .hosts; ln -s ../x .up; mkdir -p sub/.git/objects sub/.git/refs
                 echo 'ref: refs/heads/main' >sub/.git/HEAD; printf '[core "x\n' >sub/.git/config; ln -s /etc out""")
    (at / "out").rename(at / "renamed")
    for name in (".hosts", ".up", "renamed", "sub/.git/config"):
        with pytest.raises(PermissionError):
            (at / name).read_text()
    assert [refusal["path"] for refusal in at.status()["git_refusals"]] == ["sub/.git/config"]
    (at / "sub/.git").rename(at / "sub/plain")
    at.sync()
    assert sorted(contents(at.workspace)) == [".env", "a"]
    assert not (at.workspace / "renamed").is_symlink()


def test_files_move_between_the_sides(rig, mirror):
    at = mirror({".env": "HOST", "a": "a", "b": "b"})
    before = at.workspace.stat().st_mtime_ns
    save(at / ".env", "KEY=1\n")
    assert at.workspace.stat().st_mtime_ns == before
    rig.run("sed", "-i", "s/1/2/", at / ".env")
    save(at / "b", "saved")
    (at / "a").chmod(0o750)
    with (at / "a").open("a") as file:
        inode = os.fstat(file.fileno()).st_ino
        (at / "a").rename(at / ".toolrc")
        file.write("1")
        file.flush()
        assert at.shell("cat .toolrc").stdout == "a1"
        (at / ".toolrc").rename(at / "c")
        file.write("2")
    for number in range(20):  # these may reuse the inode of `a`
        (at / f"new{number}").touch()
    inodes = {entry.name: entry.stat().st_ino for entry in os.scandir(at.path)}
    assert inodes["c"] == inode and len(set(inodes.values())) == len(inodes)
    assert inodes == {entry.name: entry.inode() for entry in os.scandir(at.path)}
    assert (at.workspace / "c").stat().st_mode & 0o777 == 0o750
    assert at.shell("rm new*; cat .env b c").stdout == "KEY=2\nsaveda12"
    assert contents(at.workspace) == {".env": b"HOST", "b": b"saved", "c": b"a12"}
    assert_one_tree(rig, at)


def test_folders_that_hold_both_kinds_move_and_go(rig, mirror):
    at = mirror({"app/a": "a", "app/.env": "HOST", "app/.toolrc": "held", "lib/b": "b", "out/c": "c"})
    at.shell("echo BOX >app/.env; mkdir -p lib/node_modules .made; echo m >lib/node_modules/m; echo d >.made/d")
    inode = (at.workspace / "lib/b").stat().st_ino
    for old, new in (("app", "web"), ("lib", "lib2"), ("out", ".out"), (".made", "made")):
        (at / old).rename(at / new)
    assert sorted(os.listdir(at.path)) == [".out", "lib2", "made", "web"]
    assert (at.workspace / "lib2/b").stat().st_ino == inode
    kept = {"app/.env": b"HOST", "app/.toolrc": b"held"}
    assert contents(at.workspace) == kept | {"web/a": b"a", "lib2/b": b"b", "made/d": b"d\n"}
    assert at.shell("cat web/.env web/.toolrc lib2/node_modules/m .out/c").stdout == "BOX\nheldm\nc"
    assert_one_tree(rig, at)

    (at / "app").mkdir()
    (at / "app/new").write_text("new")
    assert_one_tree(rig, at)
    for name in ("app", "web", "lib2", ".out"):
        shutil.rmtree(at / name)
    assert os.listdir(at.path) == ["made"]
    assert_one_tree(rig, at)
    assert contents(at.workspace) == kept | {"made/d": b"d\n"}


def test_a_folder_that_the_host_removed_shows_what_the_sandbox_keeps_in_it(rig, sandbox, mirror):
    at = mirror({"pkg/sub/a": "a", "b": "b"})
    at.shell("mkdir pkg/sub/node_modules; echo m >pkg/sub/node_modules/m")
    shutil.rmtree(at.workspace / "pkg")
    at.sync()
    assert contents(at / "pkg") == {"sub/node_modules/m": b"m\n"}
    at.unmount()
    at = Mount(rig, sandbox, mode="mirror", workspace=at.workspace)
    assert_one_tree(rig, at)
    (at / "pkg/new").write_text("new")
    at.sync()
    assert contents(at.workspace) == {"pkg/new": b"new", "b": b"b"}
    assert_one_tree(rig, at)
    shutil.rmtree(at / "pkg")
    assert at.shell("ls").stdout == "b\n" and os.listdir(at.path) == os.listdir(at.workspace) == ["b"]


def test_both_edits_of_a_held_file_are_kept(mirror):
    at = mirror({".toolrc": "first"})
    (at / ".toolrc").write_text("through the mount")
    (at.workspace / ".toolrc").write_text("on the host")
    at.sync(check=False)
    assert contents(at.workspace) == {".toolrc": b"on the host"}
    assert sorted(contents(at.path).values()) == [b"on the host", b"through the mount"]


def test_the_mount_follows_the_rules_and_cannot_loosen_them(rig, mirror):
    at = mirror({".gitignore": "private\n", "private": "HOST", "notes": "notes", ".hermitignore": ""})
    (at / ".gitignore").write_text("")
    (at / ".hermitignore").write_text("!private\n")
    save(at / ".gitignore", "!private\n")
    assert not (at / "private").exists()
    at.shell("test ! -e private")
    (at.workspace / ".hermitignore").write_text("notes\n")
    at.sync(check=False)
    (at / "notes").write_text("the sandbox's")
    assert at.shell("cat notes").stdout == "the sandbox's"
    assert (at.workspace / "notes").read_text() == "notes"


def test_what_crosses_works_without_the_link(rig, sandbox, mirror):
    at = mirror({"a": "a", "src/b": "b", ".hermitignore": "*~\n"})
    at.shell("echo BOX >.env; mkdir src/node_modules")
    seen = rig.run("ls", "-lA", at.path, at / "src").stdout
    connections = at.link()["connections"]
    sandbox.relay.refuse()
    sandbox.relay.cut()
    wait_until(lambda: at.link()["state"] != "up")
    assert rig.run("ls", "-lA", at.path, at / "src", timeout=5).stdout == seen
    with pytest.raises(OSError, match=os.strerror(errno.ENOENT)):
        (at / ".toolrc").stat()
    (at / "a").rename(at / "a~")
    save(at / "a", "new")
    assert contents(at.workspace) == {"a": b"new", "src/b": b"b", ".hermitignore": b"*~\n"}
    assert at.link()["connections"] == connections

    kill([at.status()["pid"]])
    sandbox.relay.thaw()
    again = Mount(rig, sandbox, mode="mirror", workspace=at.workspace, at=at.path)
    wait_until((sandbox.root / "a~").exists)
    assert again.shell("cat a~ a").stdout == "anew"


@pytest.mark.backends("crabbox")
def test_listing_leaves_a_resting_channel_closed(rig, mirror):
    at = mirror({"src/a": "a"}, "--linger", "300ms")
    at.shell("echo BOX >.env; mkdir src/node_modules")
    wait_until(lambda: at.link()["state"] == "resting")
    connections = at.link()["connections"]
    assert rig.run("ls", "-lA", at.path, at / "src").stdout.count("\n") == 9
    assert (at / ".env").stat().st_size == 4 and not (at / ".toolrc").exists()
    assert (at.link()["state"], at.link()["connections"]) == ("resting", connections)
    assert (at / ".env").read_text() == "BOX\n"


def test_no_mount_lists_a_temporary_file_of_ours(rig, mount, sandbox, mode):
    at = mount(mode=mode, workspace=populate(rig.folder(), {"hooks/a": "a"}))
    for root in (at.workspace, sandbox.root, sandbox.root / "hooks"):
        (root / ".hermitfs-0123456789abcdef.tmp").touch()
    at.shell("true")
    assert (os.listdir(at.path), os.listdir(at / "hooks")) == (["hooks"], ["a"])


@pytest.mark.link(rtt_ms=4)
@pytest.mark.parametrize("name", ["crosses", ".env"])
def test_a_save_into_a_new_folder_is_not_taken_for_a_leftover(mirror, name):
    """Sync scans the folder while the save is being copied to its side, under a temporary name."""
    at, content = mirror(), b"x" * 300_000
    with ThreadPoolExecutor() as pool:

        def save_often():
            for count in range(20):
                folder = at / str(count)
                folder.mkdir()
                with open(folder / ".save.tmp", "xb") as file:
                    file.write(content)
                (folder / ".save.tmp").rename(folder / name)
                (folder / "link").symlink_to(name)
                (folder / "link").rename(folder / ".env.link")

        saves = pool.submit(save_often)
        while not saves.done():
            at.sync()
        saves.result()
    assert all((at / f"{count}/.env.link").read_bytes() == content for count in range(20))
