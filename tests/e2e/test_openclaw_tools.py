"""OpenClaw's own file tools, pointed straight at a mount."""

import pytest

from rig import REPOSITORY
from rig.openclaw import install

CHECKS = REPOSITORY / "tests/openclaw/gateway-tools.mjs"


@pytest.mark.backends("ssh")
def test_all_checks_pass(rig, mount, sandbox, mode):
    programs = install() or pytest.skip("OpenClaw needs Node 24.16 or later")
    at = mount(mode=mode, workspace=rig.folder())
    package = (programs / "openclaw").resolve().parent
    barrier = [rig.binary, "exec", at.path, "--", "true"]
    done = rig.run(programs / "node", CHECKS, package, at.path, sandbox.root, *barrier, check=False)
    assert done.stdout.endswith("65 passed, 0 failed\n"), done.stdout + done.stderr
