"""The real OpenClaw, in the rig's home: on loopback, with no model, no update checks and no discovery."""

import http.client
import json
import os
import pwd
import secrets
import shutil
import subprocess
from pathlib import Path
from typing import Any

from rig.host import REPOSITORY, Rig
from rig.processes import run, wait_until
from rig.ssh import SshServer, unused_port

PLUGIN = REPOSITORY / "tools/openclaw-plugin"
DRIVER = REPOSITORY / "tests/openclaw/driver"
NO_NODE = 77
RELOADED = "config hot reload applied"


class ToolFailed(RuntimeError):
    pass


def install() -> Path | None:
    """The folder with `node` and `openclaw`, or None where no Node is new enough."""
    done = run(REPOSITORY / "tools/install-openclaw", check=False)
    if done.returncode not in (0, NO_NODE):
        raise RuntimeError(f"OpenClaw cannot be installed: {done.stderr}")
    return Path(done.stdout.strip()) if done.returncode == 0 else None


def ssh_settings(server: SshServer, workspace_root: Path) -> dict[str, Any]:
    """`sandbox.ssh` for one of the rig's servers."""
    return {
        "target": f"{pwd.getpwuid(os.geteuid()).pw_name}@127.0.0.1:{server.port}",
        "workspaceRoot": str(workspace_root),
        "identityFile": str(server.key),
        "knownHostsFile": str(server.known_hosts),
    }


class OpenClaw:
    """Puts `openclaw` into the rig's PATH. `sandbox` holds the defaults, and `agents` each one's overrides."""

    def __init__(self, rig: Rig, programs: Path, sandbox: dict[str, Any], agents: dict[str, dict[str, Any]]) -> None:
        self.rig, self.port, self.token = rig, unused_port(), secrets.token_hex()
        self.state = rig.home / ".openclaw"
        self.config = self.state / "openclaw.json"
        self.log = rig.folder("gateway") / "log"
        self.workspaces = {agent: rig.folder(agent) for agent in agents}
        self._gateway: subprocess.Popen[bytes] | None = None
        rig.env = {name: value for name, value in rig.env.items() if not name.startswith("OPENCLAW_")} | {
            "PATH": os.pathsep.join([str(programs), str(rig.binary.parent), rig.env["PATH"]]),
            "TMPDIR": str(rig.folder("tmp")),
            "NODE_COMPILE_CACHE": str(programs.parent / "compiled"),
            "OPENCLAW_NO_AUTO_UPDATE": "1",
            "OPENCLAW_DISABLE_BONJOUR": "1",
            "OPENCLAW_OFFLINE": "1",
            "OPENCLAW_SKIP_CHANNELS": "1",
            "OPENCLAW_SKIP_CRON": "1",
            "DO_NOT_TRACK": "1",
            "npm_config_offline": "true",
        }
        entries = {name: {"workspace": str(self.workspaces[name]), "sandbox": own} for name, own in agents.items()}
        self.state.mkdir(mode=0o700)
        self.config.write_text(json.dumps(self._settings(sandbox, entries)))

    def _settings(self, sandbox: dict[str, Any], entries: dict[str, Any]) -> dict[str, Any]:
        driver = shutil.copytree(DRIVER, self.rig.folder("plugins") / "driver")
        return {
            "update": {"checkOnStart": False},
            "discovery": {"mdns": {"mode": "off"}},
            "models": {"catalogRefresh": {"enabled": False}},
            "logging": {"file": str(self.log.with_name("details"))},
            "gateway": {
                "mode": "local",
                "bind": "loopback",
                "port": self.port,
                "auth": {"mode": "token", "token": self.token},
                "controlUi": {"enabled": False},
            },
            "plugins": {"allow": ["driver"], "load": {"paths": [str(driver)]}, "slots": {"memory": "none"}},
            "agents": {
                "ownership": "explicit",
                "defaults": {"sandbox": {"mode": "all", **sandbox}, "heartbeat": {"every": "0m"}},
                "entries": entries,
            },
        }

    def cli(self, *argv: object, **options: Any) -> subprocess.CompletedProcess[str]:
        return self.rig.run("openclaw", *argv, **options)

    def install_plugin(self) -> None:
        """As docs/openclaw.md says, from a copy such as `meson install` makes."""
        folder = self.rig.folder("plugins") / "openclaw-plugin"
        shutil.copytree(PLUGIN, folder, ignore=shutil.ignore_patterns("node_modules"))
        self.cli("plugins", "install", "--link", folder, "--force", "--accept-capabilities")

    def configure(self, key: str, value: Any) -> None:
        """As `openclaw config set`, which takes seconds."""
        settings = json.loads(self.config.read_text())
        *parents, last = key.split(".")
        section = settings
        for name in parents:
            section = section.setdefault(name, {})
        section[last] = value
        self.config.write_text(json.dumps(settings))

    def reload_plugin(self, settings: dict[str, Any]) -> None:
        """Returns once the running Gateway has loaded the plugin again, with these settings."""
        reloads = self.log.read_text().count(RELOADED)
        self.configure("plugins.entries.hermitfs.config", settings)
        wait_until(lambda: self.log.read_text().count(RELOADED) > reloads, 120)

    def start(self) -> None:
        with self.log.open("ab") as log:
            self._gateway = self.rig.start("openclaw", "gateway", "run", stdout=log, stderr=log)
        wait_until(self._is_ready, 240)

    def stop(self) -> None:
        assert self._gateway
        self._gateway.terminate()
        self._gateway.wait(60)

    def _is_ready(self) -> bool:
        assert self._gateway
        if self._gateway.poll() is not None:
            raise RuntimeError(f"the Gateway ended: {self.log.read_text()}")
        try:
            return self._request("GET", "/readyz")[0] == 200
        except OSError:
            return False

    def _request(self, method: str, path: str, body: str | None = None) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request(method, path, body, {"Authorization": f"Bearer {self.token}"})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def drive(self, action: str, **fields: Any) -> Any:
        status, body = self._request("POST", "/driver", json.dumps({"action": action, **fields}))
        if status != 200:
            raise RuntimeError(f"the Gateway answered {status}: {body!r}\n{self.log.read_text()}")
        answer = json.loads(body)
        if "error" in answer:
            raise ToolFailed(answer["error"])
        return answer


class Turn:
    """An agent's tools, as the Gateway hands them to the model for one turn."""

    def __init__(self, openclaw: OpenClaw, agent: str, session: str = "main") -> None:
        self._openclaw = openclaw
        begun = openclaw.drive("begin", agent=agent, session=session, workspace=str(openclaw.workspaces[agent]))
        self._id: int = begun["id"]
        self.name: str = begun["name"]
        self.workdir = Path(begun["workdir"])
        self.tools: list[str] = begun["tools"]

    def call(self, tool: str, cancel_after_ms: int = 0, **args: Any) -> Any:
        return self._openclaw.drive("callTool", turn=self._id, tool=tool, args=args, cancelAfterMs=cancel_after_ms)

    def bridge(self, method: str, **args: Any) -> Any:
        return self._openclaw.drive("callBridge", turn=self._id, method=method, args=args).get("result")

    def exec_spec(self, **request: Any) -> Any:
        return self._openclaw.drive("execSpec", turn=self._id, request=request)

    def read(self, path: object) -> str:
        return str(self.call("read", path=str(path))["text"])

    def ls(self, path: object = ".") -> str:
        return str(self.call("ls", path=str(path))["text"])

    def write(self, path: object, content: str) -> None:
        self.call("write", path=str(path), content=content)

    def edit(self, path: object, old: str, new: str) -> None:
        self.call("edit", path=str(path), edits=[{"oldText": old, "newText": new}])

    def patch(self, *lines: str) -> None:
        self.call("apply_patch", input="\n".join(["*** Begin Patch", *lines, "*** End Patch"]))

    def exec(self, command: str, **args: Any) -> str:
        return str(self.call("exec", command=command, **{"yieldMs": 60_000, **args})["text"])
