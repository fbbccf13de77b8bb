"""Each way to get hermitfs gives one that mounts. `tools/check packaging` runs these."""

import os
import re
import shutil
from pathlib import Path

import pytest

from rig import BACKENDS, HERMITFS, REPOSITORY, Mount, SshServer, contents, is_mounted, populate, run

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(1800)]

NATIVE = os.uname().machine
FOREIGN = {"x86_64": "aarch64", "aarch64": "x86_64"}[NATIVE]
ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


def check_installation(rig, prefix, cpus):
    for name in "share/man/man1/hermitfs.1*", "share/bash-completion/completions/hermitfs", "bin/git-remote-hermitfs":
        assert list(prefix.glob(name)), name
    agents = {path.name: path.read_bytes()[18] for path in (prefix / "libexec/hermitfs").glob("hermitfs-agent-*")}
    assert agents == {f"hermitfs-agent-{cpu}": ELF_MACHINES[cpu] for cpu in cpus}
    rig.binary = rig.folder("path") / "hermitfs"
    rig.binary.symlink_to(prefix / "bin/hermitfs")
    for backend in "local", "ssh":
        at = Mount(rig, BACKENDS[backend](rig), workspace=populate(rig.folder(), {"seeded": "text"}))
        at.exec("cp", "seeded", "copy")
        assert contents(at.path) == {"seeded": b"text", "copy": b"text"}
        at.unmount()


def mount_foreign_host(rig):
    """Mounts an SSH host whose `uname` names the other CPU."""
    tools = populate(rig.folder("tools"), {"uname": f"#!/bin/sh\necho {FOREIGN}\n"})
    (tools / "uname").chmod(0o755)
    server = SshServer(rig, settings=f'ForceCommand PATH={tools}:$PATH exec sh -c "$SSH_ORIGINAL_COMMAND"')
    at = rig.folder("mnt")
    return at, rig.hermitfs("mount", f"box:{rig.folder('remote')}", at, "-F", server.config, check=False)


def test_a_build_from_a_git_url_without_the_cross_libraries(rig):
    checkout, prefix = rig.folder("checkout"), rig.folder("any prefix")
    run("git", "clone", "-q", f"file://{REPOSITORY}", checkout)
    # With tools/check's options, most objects come from the compiler's cache.
    options = {"cwd": checkout, "env": os.environ | {"CCACHE_BASEDIR": str(checkout)}}
    settings = ["-Dwerror=true", f"-Dcross_root={rig.folder('nothing')}"]
    assert re.search(
        rf"Agents *: {NATIVE}\n", run("meson", "setup", "build", "--prefix", prefix, *settings, **options).stdout
    )
    run("meson", "install", "-C", "build", **options)
    assert "tests/unit-tests" in (checkout / "build/build.ninja").read_text(), "GoogleTest is not installed"
    assert list(checkout.glob("build/tests/**/*.o")) == []
    shutil.rmtree(checkout)

    check_installation(rig, prefix, [NATIVE])
    _, refusal = mount_foreign_host(rig)
    assert refusal.returncode == 1
    assert FOREIGN in refusal.stderr and NATIVE in refusal.stderr


def test_the_debian_package(rig):
    folder, unpacked = rig.folder("package"), rig.folder("unpacked")
    run(REPOSITORY / "tools/package", folder)
    (package,) = folder.glob("hermitfs_*.deb")
    assert "Inst hermitfs" in run("apt-get", "--simulate", "--reinstall", "install", package).stdout
    depends = run("dpkg-deb", "--field", package, "Depends").stdout
    assert all(name in depends for name in ["libfuse3", "fuse3", "bubblewrap", "openssh-client"])
    run("dpkg-deb", "--extract", package, unpacked)
    assert not [name for name, data in contents(unpacked).items() if bytes(REPOSITORY / "build") in data]
    check_installation(rig, unpacked / "usr", [NATIVE, FOREIGN])


def test_the_agent_is_picked_by_the_sandboxs_cpu(rig):
    folder, agent = rig.folder("bin"), f"hermitfs-agent-{FOREIGN}"
    for name in "hermitfs", f"hermitfs-agent-{NATIVE}":
        shutil.copy(HERMITFS.with_name(name), folder)
    (folder / agent).write_text(f'#!/bin/sh\nexec qemu-{FOREIGN}-static "{HERMITFS.with_name(agent)}" "$@"\n')
    rig.binary = folder / "hermitfs"
    at, done = mount_foreign_host(rig)
    assert done.returncode == 0, done.stderr
    (at / "file").write_text("text")
    assert rig.hermitfs("exec", at, "--", "cat", "file").stdout == "text"
    assert any(argv[:1] == [f"qemu-{FOREIGN}-static"] for argv in rig.processes().values())


@pytest.mark.parametrize("own_folder", [True, False])
def test_quickstart_mounts_and_its_advice_works(rig, own_folder):
    arguments = [populate(rig.folder("a b"), {"LICENSE": "TODO"})] * own_folder
    output = rig.run(REPOSITORY / "tools/quickstart", *arguments, env={"TMPDIR": str(rig.root)}).stdout
    at = Path(re.search("mounted at (.*)", output.rpartition("The remote folder")[2])[1])
    assert (at / "LICENSE").read_text() == ([*arguments, REPOSITORY][0] / "LICENSE").read_text()
    advice = [
        line for line in output.partition("Try:")[2].splitlines() if line.startswith("  ") and "--pty" not in line
    ]
    assert "made in /sandbox" in rig.run("bash", "-ec", "\n".join(advice)).stdout
    assert not is_mounted(at)
