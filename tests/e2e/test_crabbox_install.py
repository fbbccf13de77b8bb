"""`doctor --fix`, against an HTTPS server on loopback. Every run names that server, so none can try GitHub."""

import contextlib
import hashlib
import http.server
import io
import json
import os
import ssl
import tarfile
import threading

import pytest

from rig import CommandFailed, contents, populate

LIMIT = 128 << 20


def program(version):
    return f"#!/bin/sh\necho {version}\n"


def release(files):
    """A tar.gz of programs; a value that starts with "->" makes a symlink."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            if text.startswith("->"):
                member.type, member.linkname = tarfile.SYMTYPE, text[2:]
            else:
                member.mode, member.size = 0o755, len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


GOOD = release({"crabbox": program("0.84.0")})


class Releases(http.server.BaseHTTPRequestHandler):
    """Redirects once, as GitHub does."""

    def do_GET(self):
        self.server.requests.append(self.path)
        body = self.server.body
        target = {"/release": "/asset", "/plain": f"http://127.0.0.1:{self.server.server_port}/asset"}.get(self.path)
        self.send_response(302 if target else 404 if self.path == "/missing" else 200)
        if target:
            self.send_header("Location", target)
        if self.path != "/endless":
            self.send_header("Content-Length", {"/huge": LIMIT + 1, "/cut": len(body) + 1}.get(self.path, len(body)))
        self.end_headers()
        with contextlib.suppress(OSError):
            for piece in [bytes(1 << 20)] * 2 * (LIMIT >> 20) if self.path == "/endless" else [body]:
                self.wfile.write(piece)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(rig):
    key, certificate = (rig.root / name for name in ("key.pem", "certificate.pem"))
    request = "req -x509 -nodes -newkey ed25519 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    rig.run("openssl", *request.split(), "-keyout", key, "-out", certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    path = [folder for folder in os.get_exec_path() if not os.path.exists(f"{folder}/crabbox")]
    rig.env |= {"SSL_CERT_FILE": str(certificate), "no_proxy": "*", "PATH": ":".join(path)}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Releases) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.body, server.requests = GOOD, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def fix(rig, server):
    def run(*argv, path="/release", pinned=False, **options):
        digest = [] if pinned else ["--crabbox-sha256", hashlib.sha256(server.body).hexdigest()]
        url = f"https://127.0.0.1:{server.server_port}{path}"
        done = rig.hermitfs("doctor", *argv, "--fix", "--crabbox-url", url, *digest, "--json", check=False, **options)
        (check,) = (check for check in json.loads(done.stdout)["checks"] if check["name"] == "fix")
        assert done.returncode == (check["verdict"] != "ok")
        return f"{check['verdict']}: {check['detail']}"

    return run


def put_in_path(rig, text):
    folder = populate(rig.folder("bin"), {"crabbox": text})
    (folder / "crabbox").chmod(0o755)
    rig.env["PATH"] = f"{folder}:{rig.env['PATH']}"
    return folder / "crabbox"


@pytest.mark.backends("crabbox")
@pytest.mark.parametrize("own", [None, "0.56.0"])
def test_a_missing_or_old_crabbox_is_installed_and_then_used(rig, sandbox, mount, server, fix, own):
    server.body = release({"crabbox": sandbox.provider.program.read_text(), "./crabbox-runtime/helper": "text"})
    sandbox.options = []
    users = own and put_in_path(rig, program(own))
    with pytest.raises(CommandFailed, match="hermitfs doctor --fix"):
        mount()

    assert fix().startswith("ok: installed Crabbox")
    assert contents(rig.state / "tools").keys() == {"crabbox/crabbox", "crabbox/crabbox-runtime/helper"}
    assert mount().exec("echo", "works").stdout == "works\n"
    assert fix().endswith("nothing to do")
    assert server.requests == ["/release", "/asset"]
    assert not users or contents(users.parent) == {"crabbox": program(own).encode()}


def test_the_users_own_crabbox_wins_once_it_is_new_enough(rig, server, fix):
    fix()
    users = put_in_path(rig, program("0.100.0"))
    assert (fix(), len(server.requests)) == (f"ok: {users} is version 0.100.0; nothing to do", 2)


def test_an_old_crabbox_that_is_named_by_a_flag_is_not_replaced(rig, server, fix):
    assert "name that one with --binary" in fix("crabbox://name", "--binary", put_in_path(rig, program("0.9.0")))
    assert server.requests == []


def test_a_broken_installation_is_replaced_only_by_a_good_one(rig, server, fix):
    before = contents(populate(rig.state / "tools", {"crabbox/crabbox": "broken", "crabbox/stale": ""}))
    server.body = release({"crabbox": program("0.1.0")})
    assert "no usable Crabbox" in fix()
    assert contents(rig.state / "tools") == before
    populate(rig.state / "tools/crabbox.new", {"crabbox": "left by a killed run"})
    server.body = GOOD
    assert fix().startswith("ok: installed Crabbox 0.84.0")
    assert contents(rig.state / "tools") == {"crabbox/crabbox": program("0.84.0").encode()}


@pytest.mark.parametrize(
    ("body", "options", "reason"),
    [
        (GOOD, {"pinned": True}, "has the SHA-256"),
        (GOOD, {"env": {"SSL_CERT_FILE": ""}}, "certificate"),
        (GOOD, {"path": "/missing"}, "404"),
        (GOOD, {"path": "/plain"}, "not HTTPS"),
        (GOOD, {"path": "/cut"}, "cannot download"),
        (GOOD, {"path": "/huge"}, "over the limit of 128 MiB"),
        (GOOD, {"path": "/endless"}, "over the limit of 128 MiB"),
        (b"<html>", {}, "no readable tar.gz"),
        (release({"other": ""}), {}, "no usable Crabbox"),
        (release({"crabbox": program("0.84.0"), "../outside": ""}), {}, "no plain file inside it"),
        (release({"crabbox": program("0.84.0"), "link": "->.."}), {}, "no plain file inside it"),
    ],
    ids=["digest", "trust", "404", "http", "cut", "huge", "endless", "garbage", "no-program", "outside", "link"],
)
def test_a_bad_download_installs_nothing(rig, server, fix, body, options, reason):
    server.body = body
    outcome = fix(**options)
    assert outcome.startswith("failed") and reason in outcome
    assert list(rig.state.glob("tools/*")) == []


def test_the_program_does_not_link_libcurl(rig):
    """It would slow the start of every `exec`."""
    assert "curl" not in rig.run("ldd", rig.binary).stdout
