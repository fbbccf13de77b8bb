"""`forward` and `exec --forward`. Only a local sandbox has a loopback of its own; the others share this machine's."""

import os
import re
import signal
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import Mount, populate, wait_until
from rig.sandboxes import crabbox
from rig.ssh import unused_port

PYTHON = os.path.realpath(sys.executable)
MIB = 1 << 20

# It prints its port. A connection's first line says what it is to do.
SERVER = """
import socket, struct, sys, threading

def serve(client):
    with client, client.makefile("rb") as lines:
        order = lines.readline().strip()
        if order == b"echo":
            while data := lines.read1():
                client.sendall(data)
            client.sendall(b"bye")
        elif order == b"flood":
            while True:
                client.sendall(bytes(1 << 16))
        elif order == b"abort":
            client.sendall(b"part")
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif order == b"listen":
            client.shutdown(socket.SHUT_WR)
            print(len(lines.read()), flush=True)
        elif order == b"stall":
            threading.Event().wait()

threading.excepthook = lambda _: None
family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
listener = socket.create_server((sys.argv[1], 0), family=family, backlog=2048)
print(listener.getsockname()[1], flush=True)
while True:
    threading.Thread(target=serve, args=[listener.accept()[0]]).start()
"""


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


LOOPBACK = ["127.0.0.1", "::1"] if has_ipv6() else ["127.0.0.1"]
ssh_only = pytest.mark.backends("ssh")


def start_server(rig, *launcher, address="127.0.0.1"):
    server = rig.start(*launcher, PYTHON, "-c", SERVER, address, stdout=subprocess.PIPE)
    server.port = int(server.stdout.readline())
    return server


def forward(at, port):
    argv = [at.rig.binary, "forward", f"0:{port}"]
    client = at.rig.start(*argv, cwd=at.path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    client.port = int(re.fullmatch(rf"localhost:(\d+) -> sandbox:{port}\n", client.stdout.readline())[1])
    return client


def ask(port, order, address="127.0.0.1"):
    connection = socket.create_connection((address, port), timeout=20)
    connection.sendall(order + b"\n")
    return connection


def rest_of(connection):
    with connection, connection.makefile("rb") as stream:
        return stream.read()


def converse(port, address="127.0.0.1"):
    """An open connection, as of a WebSocket, that has carried a few messages each way."""
    connection = ask(port, b"echo", address)
    for message in b"a", b"b":
        connection.sendall(message)
        assert connection.recv(1) == message
    return connection


def check_echo(connection, size):
    """Both directions at once, and the answer's end only after ours."""
    data = os.urandom(size)
    with ThreadPoolExecutor() as sender:
        sender.submit(lambda: (connection.sendall(data), connection.shutdown(socket.SHUT_WR)))
        assert rest_of(connection) == data + b"bye"


def open_connections(at):
    return at.status()["forwards"][0]["connections"]


@pytest.mark.concurrent
def test_a_port_is_forwarded_until_ctrl_c(rig, backend, mount, mode):
    at = mount(mode=mode)
    inside = [rig.binary, "exec", at.path, "--"] if backend == "local" else []
    server = start_server(rig, *inside, address=LOOPBACK[-1 if mode == "mirror" else 0])
    client = forward(at, server.port)
    for address in LOOPBACK:
        check_echo(ask(client.port, b"echo", address), MIB)
    socket.create_server(("127.0.0.2", client.port)).close()  # a listener on every address would be in the way

    with ask(client.port, b"listen") as connection:
        assert connection.recv(1) == b""
        connection.sendall(b"still heard")
    assert server.stdout.readline() == b"11\n"
    wait_until(lambda: open_connections(at) == 0)

    connection = converse(client.port)
    listed = {"local_port": client.port, "sandbox_port": server.port, "connections": 1, "problem": ""}
    assert at.status()["forwards"] == [listed]
    assert f"localhost:{client.port} -> sandbox:{server.port}, 1 open" in rig.hermitfs("status", at.path).stdout
    client.send_signal(signal.SIGINT)
    assert (client.wait(), client.stderr.read(), at.status()["forwards"]) == (0, "", [])
    socket.create_server(("127.0.0.1", client.port)).close()
    with pytest.raises(ConnectionResetError):
        rest_of(connection)


@ssh_only
@pytest.mark.concurrent
def test_stalled_connections_hold_up_nobody(rig, mount):
    at = mount()
    port = forward(at, start_server(rig).port).port
    download, upload = ask(port, b"flood"), ask(port, b"stall")
    upload.settimeout(0.3)
    with pytest.raises(TimeoutError):
        upload.sendall(bytes(200 * MIB))

    crowd = [converse(port) for _ in range(200)]
    assert open_connections(at) == 202
    with ThreadPoolExecutor(200) as pool:
        list(pool.map(lambda connection: check_echo(connection, 50_000), crowd))
    (at / "file").write_text("text")
    assert at.exec("cat", "file").stdout == "text"

    with download, download.makefile("rb") as stream:
        assert stream.read(30 * MIB) == bytes(30 * MIB)
    wait_until(lambda: open_connections(at) == 1)
    assert at.link()["connections"] == 1


@ssh_only
@pytest.mark.concurrent
def test_whatever_is_cut_short_is_reset_and_the_listener_stays(rig, sandbox, mount):
    at, server = mount(), start_server(rig)
    client = forward(at, server.port)
    with ask(client.port, b"abort") as connection:
        assert connection.recv(100) == b"part"
        with pytest.raises(ConnectionResetError):
            connection.recv(100)

    connections = converse(client.port), ask(client.port, b"flood")
    assert connections[1].recv(1)
    sandbox.relay.cut()
    for connection in connections:
        with pytest.raises(ConnectionResetError):
            rest_of(connection)
    assert "connection to the sandbox was lost" in client.stderr.readline()
    check_echo(ask(client.port, b"echo"), 10)

    server.kill()
    server.wait()
    for _ in range(2):
        with pytest.raises(ConnectionResetError):
            rest_of(socket.create_connection(("127.0.0.1", client.port)))
    assert f"nothing listens on port {server.port} in the sandbox" in at.status()["forwards"][0]["problem"]
    at.unmount()
    refused, ended = client.stderr.read().splitlines()
    assert ("nothing listens" in refused, "mount has ended" in ended, client.wait()) == (True, True, 0)


@ssh_only
def test_a_killed_daemon_resets_its_connections(rig, mount):
    at = mount()
    client = forward(at, start_server(rig).port)
    connection = converse(client.port)
    os.kill(at.status()["pid"], signal.SIGKILL)
    with pytest.raises(ConnectionResetError):
        rest_of(connection)
    assert (client.wait(), "daemon ended" in client.stderr.read()) == (1, True)


@ssh_only
def test_a_busy_or_bad_port_is_named(rig, mount):
    at, free = mount(), unused_port()
    for address in LOOPBACK:
        busy = start_server(rig, address=address).port
        done = rig.hermitfs("forward", at.path, f"{free}:80", f"{busy}:80", check=False)
        assert (done.returncode, done.stdout, f"port {busy} is in use" in done.stderr) == (1, "", True)
    done = rig.hermitfs("exec", at.path, "--forward", f"{busy}:80", "--", "touch", "ran", check=False)
    assert (done.returncode, os.listdir(at.path), at.status()["forwards"]) == (125, [], [])
    for bad in "0", "65536", "http", "80:", "80:0", "8080:localhost:80", "":
        done = rig.hermitfs("forward", at.path, bad, check=False)
        assert (done.returncode, f"'{bad}' is not [LOCAL:]PORT" in done.stderr) == (2, True), done.stderr
    assert "PORT is required" in rig.hermitfs("forward", at.path, check=False).stderr


@pytest.mark.backends("local")
@pytest.mark.parametrize("flags", [[], ["--net"]])
def test_exec_forwards_while_its_command_runs(rig, mount, flags):
    page, port = os.urandom(3 * MIB), unused_port()
    at = mount(*flags, workspace=populate(rig.folder(), {"page": page}))
    once = f"""import http.server as h
server = h.HTTPServer(("127.0.0.1", {port}), h.SimpleHTTPRequestHandler)
print(flush=True)
server.handle_request()"""
    argv = [rig.binary, "exec", at.path, "--forward", port, "--", PYTHON, "-c", once]
    command = rig.start(*argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert command.stdout.readline() == "\n"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://localhost:{port}/page") as response:
        assert response.read() == page
    said = command.stderr.read()
    assert (command.wait(), at.status()["forwards"]) == (0, [])
    assert (f"localhost:{port} -> sandbox:{port}" in said, "needs no forward" in said) == (True, bool(flags))


def test_crabbox_rests_beside_an_idle_listener(rig):
    at = Mount(rig, crabbox(rig), "--linger", "200ms", "--max-open", "200ms")
    client = forward(at, start_server(rig).port)
    wait_until(lambda: at.link()["state"] == "resting")
    connection = converse(client.port)
    connection.settimeout(0.7)
    with pytest.raises(TimeoutError):  # and no reset, though both limits have passed
        connection.recv(1)
    connection.settimeout(20)
    check_echo(connection, 10)
    wait_until(lambda: at.link()["state"] == "resting")
