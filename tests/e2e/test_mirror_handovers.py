"""A name in a mirror mount passes from one side to the other, sooner than sync can tell."""

import pytest

from rig import contents, populate, wait_until

pytestmark = [pytest.mark.backends("ssh"), pytest.mark.link(rtt_ms=20)]

FILES = {".gitignore": "*.o\nout/\n", "keep.c": "keep", "src/a.c": "a", "src/b.c": "b", "src/out": "a file"}
LINK_OVER = "mkdir out; echo built > out/f; cp -p keep.c saved; "
SCRIPTS = {
    "a file comes back from under a link": LINK_OVER + "ln -sf out/f keep.c; mv saved keep.c",
    "it is removed first": LINK_OVER + "rm keep.c; ln -s out/f keep.c; rm keep.c; cp -p saved keep.c",
    "a file becomes an ignored folder": "rm src/out; mkdir src/out; echo new > src/out/f",
    "it is renamed away": "mv src/out src/in; mkdir src/out; echo new > src/out/f",
    "a folder is made again": """
        for pause in 0 0.005 0.01 0.02 0.04; do
            rm -r src; sleep $pause; mkdir -p src/deep; echo $pause > src/deep/a.o; cat src/deep/a.o; rm src/deep/a.o
        done; echo last > src/deep/a.o""",
    "a folder with ignored files is removed again and again": """
        for n in 0 1 2 3 4 5 6 0 1 2; do
            rm -rf d; mkdir -p d/e; echo $n > d/e/x.c; echo $n > d/e/x.o; echo $n > d/y.o; sleep 0.0$n
        done; rm -r d; sleep 0.1; ls""",
    "a new file is ignored": "echo precious > src/n.log; echo '*.log' >> .gitignore; cat src/n.log",
    "changed files are ignored": "echo new > src/a.c; rm src/b.c; echo '*.c' > src/.gitignore; ls src; cat src/a.c",
    "an open file is ignored": """
        exec 3> x; mv x x.log; echo 1 >&3; echo '*.log' >> .gitignore; echo 2 >&3; cat x.log; echo 3 >&3""",
    "a log is ignored while it is appended to": """
        for n in $(seq 30); do echo $n >> x.log; sleep 0.005; done &
        sleep 0.05; echo '*.log' >> .gitignore; wait $!; cat x.log""",
    "the rules were opened first": "exec 3>> .gitignore; echo precious > n.log; echo '*.log' >&3; cat n.log",
    "the rules ignore themselves": """
        mkdir v; echo '*' > v/.gitignore; echo new > v/f; echo '*' > src/t; mv src/t src/.gitignore
        echo .gitignore >> .gitignore; cat .gitignore v/.gitignore src/.gitignore""",
    "an editor saves the rules": "echo new > src/a.c; sed -i 's,out/,src/,' .gitignore; cat src/a.c; rm src/b.c",
}


@pytest.mark.parametrize("flags", [[], ["--write-behind"]], ids=["waiting", "write-behind"])
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_it_ends_as_on_a_disk(rig, mirror, script, flags):
    at = mirror(FILES, *flags)
    disk = populate(rig.folder("disk"), FILES)
    contents(at.path)
    assert rig.run("sh", "-ec", script, cwd=at.path).stdout == rig.run("sh", "-ec", script, cwd=disk).stdout
    assert contents(at.path) == contents(disk)
    at.sync()
    assert contents(at.path) == contents(at.sandbox.root) == contents(disk)


def test_a_file_that_you_put_back_outlasts_the_link_that_a_command_had_left_there(mirror):
    at = mirror(FILES)
    at.shell("mkdir out; echo built > out/f; ln -sf out/f keep.c")
    saved = (at.workspace / "keep.c").rename(at.workspace / "saved")
    at.sync(check=False)
    (at.sandbox.root / "keep.c").unlink()
    saved.rename(at.workspace / "keep.c")
    at.sync()
    assert contents(at.workspace)["keep.c"] == contents(at.sandbox.root)["keep.c"] == b"keep"


def test_a_cut_connection_does_not_hide_a_new_file(rig, mirror):
    at = mirror(FILES)
    at.sandbox.relay.cut_after(100)
    rig.run("sh", "-ec", "seq 2000 > n.log; echo '*.log' >> .gitignore", cwd=at.path)
    assert (at / "n.log").read_text().endswith("\n2000\n")


@pytest.mark.plain_build
def test_the_rules_can_be_edited_without_the_link(mirror):
    at = mirror(FILES)
    at.sandbox.relay.refuse()
    at.sandbox.relay.cut()
    wait_until(lambda: at.link()["state"] != "up")
    (at / ".gitignore").write_text("*.log\n")
    assert (at.workspace / ".gitignore").read_text() == "*.log\n"
