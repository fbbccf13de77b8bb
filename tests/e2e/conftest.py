"""Fixtures for the end-to-end tests.

    def test_write(mount, sandbox):           # runs on every backend
        at = mount()                          # mount("--read-only", mode="mirror", workspace=folder)
        (at / "a").write_text("text")
        assert (sandbox.root / "a").read_text() == "text"

Ask for `mode` as well to run in both modes. Marks: backends("ssh", ...) narrows the backends,
link(rtt_ms=20, mbit=100) slows the link, timeout(SECONDS) replaces the default, `concurrent`
adds a test to the run under ThreadSanitizer, and `plain_build` keeps it out of all sanitizer runs.
With --rotate-backends, a test that names no backends runs on only one of them, unless it is in BACKEND_SPECIFIC.
"""

import functools
import signal
import threading
import zlib

import pytest

from rig import BACKENDS, Mount, Rig, SshServer, populate

# OpenSSH's first choices cost more than most tests do. The benchmark keeps them, as users do.
SshServer.common_settings = "KexAlgorithms curve25519-sha256\nCiphers aes128-gcm@openssh.com,aes128-ctr"

# The files whose subject works differently on each backend. Above the link, files behave the same on all.
BACKEND_SPECIFIC = ("test_exec", "test_forward", "test_jobs", "test_openclaw", "test_sandboxes")


def pytest_configure():
    """A run in a script's background, or under nohup, starts with these ignored, and so would all that the tests start.

    A handler that does nothing leaves this process as it was, and is not inherited.
    """
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        default=",".join(BACKENDS),
        help="only these, comma-separated; a test that suits none of them keeps its own",
    )
    parser.addoption(
        "--rotate-backends", action="store_true", default=False, help="share the backends out among the tests"
    )
    parser.addoption(
        "--one-case", action="store_true", default=False, help="run only one case of each test that has several"
    )


def pick(test_name, choices):
    """Varies from test to test, but not from run to run."""
    return choices[zlib.crc32(test_name.encode()) % len(choices)]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        wanted = metafunc.config.getoption("backends").split(",")
        mark, file = metafunc.definition.get_closest_marker("backends"), metafunc.definition.path.name
        if mark:
            wanted = [name for name in mark.args if name in wanted] or mark.args
        elif metafunc.config.getoption("rotate_backends") and not file.startswith(BACKEND_SPECIFIC):
            wanted = [pick(metafunc.definition.name, wanted)]
        metafunc.parametrize("backend", wanted)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("one_case"):
        cases = {}
        for item in items:
            cases.setdefault((item.path, item.originalname), []).append(item)
        items[:] = [pick(name, choices) for (_, name), choices in cases.items()]
    # The tests of the slow Gateway go first, so that one worker gets them all, and nobody waits for it at the end.
    items.sort(key=lambda item: item.path.name != "test_openclaw_gateway.py")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if report.failed:
        report.sections += [("hermitfs logs", rig.logs()) for rig in item.funcargs.get("watched_rigs", [])]


@pytest.fixture
def watched_rigs(request):
    """Those in this list show their logs after a failure, and have their processes killed after a timeout.

    The timeout's signal cannot free a test that waits on a hung mount; the daemon's death does.
    """
    mark = request.node.get_closest_marker("timeout")
    seconds = float(mark.args[0] if mark else request.config.getini("timeout"))
    rigs = []
    watchdog = threading.Timer(seconds + 5, lambda: [rig.kill_all() for rig in rigs])
    watchdog.start()
    yield rigs
    watchdog.cancel()


@pytest.fixture
def rig(watched_rigs):
    with Rig() as rig:
        watched_rigs.append(rig)
        yield rig


@pytest.fixture
def sandbox(request, rig, backend):
    mark = request.node.get_closest_marker("link")
    sandbox = BACKENDS[backend](rig, **(mark.kwargs if mark else {}))
    if backend == "ssh":  # test_agent_start.py covers the upload
        sandbox.server.install_agent()
    return sandbox


@pytest.fixture(params=["remote", "mirror"])
def mode(request):
    return request.param


@pytest.fixture
def mount(rig, sandbox):
    """Mounts `sandbox`; takes Mount's arguments."""
    return functools.partial(Mount, rig, sandbox)


@pytest.fixture
def mirror(rig, mount):
    """Mounts, in mirror mode, a workspace that holds `files`."""

    def mounted(files=None, *options):
        return mount(*options, mode="mirror", workspace=populate(rig.folder("workspace"), files or {}))

    return mounted
