"""Fixtures for the end-to-end tests.

    def test_write(mount, sandbox):           # runs on every backend
        at = mount()                          # mount("--read-only", mode="mirror", workspace=folder)
        (at / "a").write_text("text")
        assert (sandbox.root / "a").read_text() == "text"

Ask for `mode` as well to run in both modes. Marks: backends("ssh", ...) narrows the backends,
link(rtt_ms=20, mbit=100) slows the link, timeout(SECONDS) replaces the default, and `concurrent`
adds a test to the run under ThreadSanitizer.
"""

import functools
import threading

import pytest

from rig import BACKENDS, Mount, Rig


def pytest_addoption(parser):
    parser.addoption("--backends", default=",".join(BACKENDS), help="only these, comma-separated")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("backends")
        metafunc.parametrize("backend", mark.args if mark else list(BACKENDS))


def pytest_collection_modifyitems(config, items):
    wanted = {None, *config.getoption("backends").split(",")}
    items[:] = [
        item for item in items if not hasattr(item, "callspec") or item.callspec.params.get("backend") in wanted
    ]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if report.failed and "rig" in getattr(item, "funcargs", {}):
        report.sections.append(("hermitfs logs", item.funcargs["rig"].logs()))


@pytest.fixture
def rig(request):
    mark = request.node.get_closest_marker("timeout")
    seconds = float(mark.args[0] if mark else request.config.getini("timeout"))
    with Rig() as rig:
        # The timeout's signal cannot free a test that waits on a hung mount; the daemon's death does.
        watchdog = threading.Timer(seconds + 5, rig.kill_all)
        watchdog.start()
        rig.callback(watchdog.cancel)
        yield rig


@pytest.fixture
def sandbox(request, rig, backend):
    mark = request.node.get_closest_marker("link")
    return BACKENDS[backend](rig, **(mark.kwargs if mark else {}))


@pytest.fixture(params=["remote", "mirror"])
def mode(request):
    return request.param


@pytest.fixture
def mount(rig, sandbox):
    """Mounts `sandbox`; takes Mount's arguments."""
    return functools.partial(Mount, rig, sandbox)
