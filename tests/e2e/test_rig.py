"""The rig's own faults and clean-up, on which other tests rely."""

import os
import subprocess

import pytest

from rig import Rig, SshServer, alive, wait_until


@pytest.fixture
def server(rig):
    return SshServer(rig)


def ssh(server, script):
    return "ssh", "-F", server.config, "box", script


def test_the_relay_counts_and_cuts(rig, server):
    server.relay.cut_after(500_000)
    done = rig.run(*ssh(server, "head -c 1000000 /dev/zero"), check=False)
    assert done.returncode == 255
    assert len(done.stdout) < server.relay.bytes_carried() == 500_000
    assert rig.run(*ssh(server, "echo $HOME")).stdout == f"{server.home}\n"
    assert server.relay.bytes_up() < 500_000 < server.relay.bytes_carried()


def test_a_frozen_relay_delivers_after_the_thaw(rig, server):
    server.relay.freeze()
    client = rig.start(*ssh(server, "true"))
    with pytest.raises(subprocess.TimeoutExpired):
        client.wait(0.5)
    assert server.relay.bytes_carried() == 0
    server.relay.thaw()
    assert client.wait() == 0


@pytest.mark.backends("ssh")
def test_the_usual_ssh_sandbox_needs_no_upload(mount, sandbox):
    mount()
    assert sandbox.relay.bytes_up() < 20_000


def test_closing_a_rig_ends_its_daemons_and_no_others(rig):
    script = "setsid sleep 600 >/dev/null 2>&1 & echo $!"
    outer = int(rig.run("sh", "-c", script).stdout)
    with Rig() as other:
        inner = int(other.run("sh", "-c", script).stdout)
        wait_until(lambda: other.processes() == {inner: ["sleep", "600"]})
    assert alive(outer)
    assert not alive(inner)
    assert not os.path.exists(other.root)
