"""The conventions: help, statuses, -o options, mount(8), terminals, the log, the manual and completion."""

import contextlib
import errno
import json
import os
import re
import select
import shutil
import subprocess
from pathlib import Path

import pytest

from rig import REPOSITORY, SshServer, contents, is_mounted, populate, wait_until
from rig.unprivileged import DROP_COPIED_MOUNTS

SHARE = REPOSITORY / "tools/share"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def commands(rig):
    return re.findall(r"^  ([a-z]+) ", rig.hermitfs("--help").stdout, re.MULTILINE)


def mount_flags(rig, path):
    return set(rig.run("findmnt", "-no", "OPTIONS", "--mountpoint", path).stdout.strip().split(","))


def on_a_terminal(rig, *argv, **variables):
    """What the command writes to a terminal on stderr."""
    master, slave = os.openpty()
    command = rig.start(rig.binary, *argv, stderr=slave, env={"TERM": "xterm", "NO_COLOR": "", **variables})
    seen = b""
    while command.poll() is None or select.select([master], [], [], 0)[0]:
        if select.select([master], [], [], 0.05)[0]:
            seen += os.read(master, 4096)
    os.close(master)
    os.close(slave)
    return seen.decode()


@pytest.fixture
def on_path(rig):
    rig.env["PATH"] = f"{rig.binary.parent}:{rig.env['PATH']}"


def test_help_and_version(rig):
    assert re.fullmatch(rf"hermitfs [\d.]+\nagents:.* {os.uname().machine}.*\n", rig.hermitfs("--version").stdout)
    assert {"mount", "exec", "status", "unmount"} <= set(commands(rig))
    for command in commands(rig):
        assert f"Usage: hermitfs {command} " in rig.hermitfs(command, "--help").stdout


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        ([], "command"),
        (["mnt"], "'mnt'"),
        (["mount"], "MOUNTPOINT"),
        (["mount", "box:/srv"], "MOUNTPOINT"),
        (["unmount"], "MOUNTPOINT"),
        (["status", "--colour"], "--colour"),
        (["mount", "a", "b", "c"], "c"),
        (["mount", "nonsense", "mnt"], "nonsense"),
        (["mount", "mnt", "--mode", "both"], "--mode"),
        (["mount", "mnt", "--mode", "mirror"], "--workspace"),
        (["mount", "mnt", "-o", "ro,frobnicate=1"], "frobnicate"),
        (["mount", "mnt", "-o", "suid"], "set-id"),
        (["mount", "mnt", "-o", "auto_unmount"], "bare folder"),
        (["mount", "mnt", "-o", "\x1b[2J"], "\\x1b[2J"),
    ],
)
def test_a_mistake_in_usage_is_named(rig, argv, named):
    done = rig.hermitfs(*argv, check=False)
    assert (done.returncode, done.stdout, named in done.stderr) == (2, "", True), done.stderr


def test_options_as_sshfs_users_type_them(rig):
    server, root, at = SshServer(rig), populate(rig.folder("remote"), {"file": "text"}), rig.folder("mnt")
    options = f"ro,reconnect,port={server.port},IdentityFile={server.key},UserKnownHostsFile={server.known_hosts}"
    rig.hermitfs("mount", f"127.0.0.1:{root}", at, "-F", "/dev/null", "-o", options, "-oidmap=user")
    assert (contents(at), mount_flags(rig, at) >= {"ro", "nosuid", "nodev", "noexec"}) == ({"file": b"text"}, True)
    with pytest.raises(OSError, match=os.strerror(errno.EROFS)):
        (at / "new").touch()


def test_only_o_exec_lets_programs_run(rig):
    workspace = populate(rig.folder("workspace"), {"program": "#!/bin/sh\necho ran\n"})
    (workspace / "program").chmod(0o755)
    plain, lifted = rig.folder("mnt"), rig.folder("mnt")
    rig.hermitfs("mount", plain, "--workspace", workspace)
    rig.hermitfs("mount", lifted, "--workspace", workspace, "-o", "exec")
    assert rig.run(lifted / "program").stdout == "ran\n"
    with pytest.raises(PermissionError):
        rig.run(plain / "program")


@as_root
def test_with_allow_other_the_kernel_checks_permissions(rig):
    workspace = populate(rig.folder("workspace"), {"public": "public", "private": "private"})
    (workspace / "private").chmod(0o600)
    rig.root.chmod(0o755)
    rig.hermitfs("mount", shared := rig.folder("mnt"), "--workspace", workspace, "-o", "allow_other")
    rig.hermitfs("mount", own := rig.folder("mnt"), "--workspace", workspace)
    shared.chmod(0o755)
    done = rig.run("cat", shared / "public", shared / "private", own / "public", user="nobody", cwd="/", check=False)
    assert (done.stdout, done.stderr.count("Permission denied")) == ("public", 2)


@as_root
@pytest.mark.parametrize("way", ["command", "fstab"])
def test_mount_8(rig, way):
    workspace, at = populate(rig.folder("workspace"), {"file": "text"}), rig.folder("mnt")
    options = f"defaults,_netdev,nofail,x-systemd.automount,workspace={workspace}"
    # mount(8) hands its helpers only some of the environment; a line of shell puts the rig's back.
    settings = " ".join(f"{name}={value}" for name, value in rig.env.items() if re.match("XDG_|HOME$|.*SAN_", name))
    wrapper = populate(rig.folder("bin"), {"hermitfs": f'#!/bin/sh\nexec env {settings} {rig.binary} "$@"\n'})
    (wrapper / "hermitfs").chmod(0o755)
    (fstab := rig.home / "fstab").write_text(f"local://box {at} fuse.hermitfs {options} 0 0\n")
    argv = ["--fstab", fstab, at] if way == "fstab" else ["-t", "fuse.hermitfs", "local://box", at, "-o", options]
    script = f'mount --bind {wrapper} /usr/local/bin; mount "$@"; cat {at}/file; findmnt -no SOURCE,FSTYPE,OPTIONS {at}'
    done = rig.run("unshare", "--mount", "sh", "-ec", f"{DROP_COPIED_MOUNTS}; {script}; umount {at}", "sh", *argv)
    assert re.match(r"textlocal://box +fuse.hermitfs +rw,nosuid,nodev,noexec", done.stdout)


def test_status_for_people_and_programs(rig):
    workspace, at = populate(rig.folder("workspace"), {"r/objects/x": "", "r/refs/x": ""}), rig.folder()
    rig.hermitfs("mount", "local://box", at, "--workspace", workspace)
    rig.hermitfs("exec", at, "--", "sh", "-c", "printf '[core]\\nfsmonitor = program\\n' > r/config")
    with contextlib.suppress(PermissionError):
        (at / "r/config").read_text()
    status, text = json.loads(rig.hermitfs("status", "--json", cwd=at).stdout), rig.hermitfs("status", at).stdout
    expected = {"source": "local://box", "mode": "remote", "mountpoint": str(at), "remote_dir": "/sandbox"}
    assert expected.items() <= status.items()
    assert set(status["link"]) == {
        *("state", "problem", "needs_login", "connections", "requests"),
        *("round_trips", "bytes_sent", "bytes_received", "round_trip_ms", "waited_ms"),
    }
    assert [refusal["key"] for refusal in status["git_refusals"]] == ["core.fsmonitor"]
    assert all(part in text for part in ("local://box", status["log"], f"pid {status['pid']}", "core.fsmonitor"))


def test_doctor_needs_no_flags_for_a_mirror(rig):
    rig.hermitfs("mount", "local://box", rig.folder("mnt"), "--mode", "mirror", "--workspace", rig.folder())
    assert "FAILED" not in rig.hermitfs("doctor", "local://box").stdout
    assert "recreate is needed" in rig.hermitfs("doctor", "local://box", "--mode", "remote", check=False).stdout


def test_long_output_that_cannot_be_written_is_a_failure_and_no_crash(rig):
    argv = ["explain", "box:/" + "folder/" * 500, "--json"]
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full", "w") as full, open(writer, "w") as unread:
        for stdout, complaint in (full, "hermitfs: stdout: No space left on device\n"), (unread, ""):
            done = rig.hermitfs(*argv, stdout=stdout, check=False)
            assert (done.returncode, done.stderr) == (1, complaint)


def test_verbose_says_more_on_stderr_and_in_the_log(rig):
    for options in [], ["--verbose"]:
        at = rig.folder("mnt")
        said = rig.hermitfs("mount", at, *options).stderr
        log = Path(json.loads(rig.hermitfs("status", at, "--json").stdout)["log"]).read_text()
        assert (bool(said), " debug: " in log, f"at {at}" in log) == (bool(options), bool(options), True)


def test_colour_only_on_a_terminal_and_not_with_no_color(rig):
    assert "\x1b[" in on_a_terminal(rig, "status")
    assert "\x1b[" not in on_a_terminal(rig, "status", NO_COLOR="1") + rig.hermitfs("status", check=False).stderr


def test_a_seed_has_a_progress_bar_on_a_terminal_only(rig):
    workspace = populate(rig.folder("workspace"), {"large": bytes(3 << 20)})
    shown = on_a_terminal(rig, "mount", "local://one", rig.folder(), "--workspace", workspace)
    assert re.search(r"Seeding \[#+\] 100% 3.0 MiB of 3.0 MiB\r\x1b\[K$", shown)
    assert rig.hermitfs("mount", "local://two", rig.folder(), "--workspace", workspace).stderr == ""


def test_the_manual_has_every_command_and_option(rig):
    done = rig.run("groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=200n", "-rHY=0", SHARE / "hermitfs.1")
    missing = [
        word
        for command in commands(rig)
        for word in [f"hermitfs {command}", *re.findall(r"[ ,](--[a-z-]+)", rig.hermitfs(command, "--help").stdout)]
        if not re.search(rf"{word}(?![a-z-])", done.stdout)
    ]
    assert (done.stderr, missing) == ("", [])


@pytest.mark.usefixtures("on_path")
def test_bash_completion(rig):
    def offered(*words):
        script = 'source "$0"; COMP_WORDS=(hermitfs "$@"); COMP_CWORD=$#; _hermitfs; printf "%s\\n" "${COMPREPLY[@]}"'
        return rig.run("bash", "-c", script, SHARE / "hermitfs.bash", *words).stdout.splitlines()

    rig.hermitfs("mount", at := rig.folder("a $(touch canary)"))
    assert offered("mo") == ["mount"]
    assert offered("mount", "--tr") == ["--trust-git"]
    assert offered("mount", "--mode", "") == ["remote", "mirror"]
    assert offered("mount", "-f", "opens") == ["openshell://"]
    assert offered("explain", "c") == ["crabbox://", "command://"]
    assert (offered("unmount", str(rig.root)), (rig.home / "canary").exists()) == ([str(at)], False)


@pytest.mark.usefixtures("on_path")
def test_zsh_completion(rig):
    shutil.copy(SHARE / "hermitfs.zsh", (functions := rig.folder("functions")) / "_hermitfs")
    rig.hermitfs("mount", at := rig.folder("mnt"))
    (rig.home / ".zshrc").write_text(
        f"fpath=({functions} $fpath); autoload -U compinit; compinit -uD\n"
        "show() { print -r -- $BUFFER >> ~/lines; BUFFER= }; zle -N show; bindkey -e; bindkey '^T' show\n"
    )
    master, slave = os.openpty()
    rig.start("setsid", "--ctty", "zsh", "-d", stdin=slave, stdout=slave, stderr=slave, env={"TERM": "vt100"})
    rig.start("cat", stdin=master, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    typed = ["mo", "mount --tr", "mount --mode mi", "mount opens", f"unmount {rig.root}/"]
    os.write(master, "".join(f"hermitfs {line}\t\x14" for line in typed).encode())
    lines = rig.home / "lines"
    wait_until(lambda: lines.exists() and lines.read_text().count("\n") == 5)
    wanted = ["mount", "mount --trust-git", "mount --mode mirror", "mount openshell://", f"unmount {at}"]
    assert [line.strip() for line in lines.read_text().splitlines()] == [f"hermitfs {line}" for line in wanted]
    os.close(master)
    os.close(slave)


def test_the_systemd_unit_is_valid_and_stops_only_a_live_mount(rig):
    text = (SHARE / "hermitfs@.service.in").read_text().replace("@PROGRAM@", str(rig.binary))
    units = populate(rig.folder("units"), {"hermitfs@.service": text})
    assert rig.run("systemd-analyze", "verify", "--user", "--man=no", units / "hermitfs@work.service").stderr == ""

    # There is no user's manager here to run it, so a shell stands in.
    start, stop = (re.search(f"^Exec{step}=(.*)", text, re.MULTILINE)[1] for step in ("Start", "Stop"))
    variables = {"SOURCE": "local://box", "MOUNTPOINT": str(at := rig.folder("mnt")), "OPTIONS": "-o ro"}
    rig.run("sh", "-c", start, env=variables)
    for main_pid, stays in ("", True), ("1", False):
        rig.run("sh", "-c", stop.replace("$$", "$"), env={**variables, "MAINPID": main_pid})
        assert is_mounted(at) == stays
