"""A stand-in for the OpenShell CLI: openshell.py STATE_FOLDER ARGUMENTS...

Its gateway holds one sandbox, which openshell_server.py serves. The state's keys that a test may set:

    version      "0.1.10" or "0.0.111": the release that the CLI and the server imitate
    outage       "transport", "login" or "workspace": how every call fails
    detach       false for a CLI that is older than `create --detach`
    deny         `create` is refused, and makes nothing
    image        the files that a new /sandbox starts with
    ssh_config   lines that win over the usual ones
    fail         {"create" or "delete": how many calls fail}
    sandbox      its "phase", and "next": the phases that later looks will find
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import textwrap
import threading
from pathlib import Path
from typing import Any

from service import Failure, Service, copy_stream

WARNING = "\x1b[33m WARN\x1b[0m openshell_cli: {a newer version is available}"
NOT_FOUND = "Some requested entity was not found"
NOT_READY = "The system is not in a state required for the operation's execution"

service = Service(Path(sys.argv[1]))
disk = service.folder / "disk"


def grpc_error(code: str, message: str) -> Failure:
    """Wrapped so narrowly that the words to look for are split over two lines."""
    lines = textwrap.wrap(f"code: '{code}', message: \"{message}\"", 64)
    return Failure(1, "Error:   \u00d7 " + "\n  │ ".join(lines) + "\n")


def reach_gateway(state: dict[str, Any]) -> None:
    if state.get("outage") == "transport":
        causes = "\n  ├─▶ tcp connect error\n  ╰─▶ Connection refused (os error 111)\n"
        raise Failure(1, f"Error:   \u00d7 transport error{causes}")
    if state.get("outage") == "login":
        raise grpc_error("The request does not have valid authentication credentials", "invalid token")
    if state.get("outage") == "workspace":
        raise grpc_error(NOT_FOUND, "workspace 'default' not found")


def fail_if_asked(state: dict[str, Any], call: str) -> None:
    if state.get("fail", {}).get(call):
        state["fail"][call] -= 1
        raise grpc_error("Internal error", "the driver failed")


def find(state: dict[str, Any], name: str) -> dict[str, Any]:
    reach_gateway(state)
    # Files that a test put there beforehand stand for a sandbox that someone else made.
    if not state.get("sandbox") and any((disk / "sandbox").glob("*")):
        state["sandbox"] = {"id": "foreign", "name": name, "phase": "Ready"}
    sandbox: dict[str, Any] | None = state.get("sandbox")
    if not sandbox or sandbox["name"] != name:
        raise grpc_error(NOT_FOUND, "sandbox not found")
    return sandbox


def get(options: argparse.Namespace) -> None:
    with service.change() as state:
        sandbox = dict(find(state, options.name))
        if state["sandbox"].get("next"):
            state["sandbox"]["phase"] = state["sandbox"]["next"].pop(0)
        elif sandbox["phase"] == "Deleting":
            state["sandbox"] = None
    print(json.dumps({key: sandbox[key] for key in ("id", "name", "phase")} | {"policy": {}}, indent=2))


def create(options: argparse.Namespace) -> None:
    with service.change() as state:
        reach_gateway(state)
        if state.get("sandbox"):
            raise grpc_error("Some entity that we attempted to create already exists", "sandbox already exists")
        if state.get("deny"):
            raise grpc_error("Client specified an invalid argument", "the policy is invalid")
        state["created"] = state.get("created", 0) + 1
        ends = state.get("detach", True) and options.tail != ["sleep", "infinity"]
        state["sandbox"] = {
            "id": f"id-{state['created']}",
            "name": options.name,
            "phase": "Error" if ends else "Ready",
            "may_write_agent": bool(options.policy) and "/agent" in Path(options.policy).read_text(),
        }
        (disk / "sandbox").mkdir(parents=True, exist_ok=True)
        for name, text in state.get("image", {}).items():
            (disk / "sandbox" / name).parent.mkdir(parents=True, exist_ok=True)
            (disk / "sandbox" / name).write_text(text)
        fail_if_asked(state, "create")
    print(f"\x1b[1mCreated sandbox:\x1b[0m {options.name}")


def start(options: argparse.Namespace) -> None:
    with service.change() as state:
        sandbox = find(state, options.name)
        if sandbox["phase"] != "Stopped":
            raise grpc_error(NOT_READY, "sandbox is not stopped")
        sandbox.update(phase="Starting", next=["Ready"])


def delete(options: argparse.Namespace) -> None:
    with service.change() as state:
        sandbox = find(state, options.name)
        fail_if_asked(state, "delete")
        sandbox.update(phase="Deleting", next=[])
        subprocess.run(["sh", "-c", 'chmod -R u+rwX "$1"; rm -rf "$1"', "sh", disk], check=True, capture_output=True)
    print(f"✓ Deleted sandbox {options.name}")


def ssh_config(options: argparse.Namespace) -> None:
    """Built locally, so it succeeds for a missing sandbox too."""
    gateway = options.gateway or options.gateway_endpoint or "local"
    proxy = ["ssh-proxy", "--gateway-name", gateway, "--name", options.name, "--workspace", options.workspace]
    lines = [
        *service.read().get("ssh_config", []),
        "User sandbox",
        "StrictHostKeyChecking no",
        "UserKnownHostsFile /dev/null",
        "GlobalKnownHostsFile /dev/null",
        "LogLevel ERROR",
        "ServerAliveInterval 15",
        "ServerAliveCountMax 3",
        f"ProxyCommand {shlex.join([str(service.folder / 'openshell'), *proxy])}",
    ]
    print(f"Host openshell-{options.name}.{options.workspace}", *lines, sep="\n    ")


def ssh_proxy(options: argparse.Namespace) -> None:
    if "://" in options.gateway_name and not options.server:
        raise Failure(1, f"Error:   \u00d7 Unknown gateway '{options.gateway_name}'")
    with service.change() as state:
        if find(state, options.name)["phase"] != "Ready":
            raise grpc_error(NOT_READY, "sandbox is not ready")
    with socket.socket() as link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if link.connect_ex(("127.0.0.1", state["port"])):
            raise grpc_error("Unavailable", "supervisor relay failed")

        def send() -> None:
            copy_stream(0, link.fileno())
            os._exit(0)

        threading.Thread(target=send, daemon=True).start()
        copy_stream(link.fileno(), 1)


def sandbox_name(text: str) -> str:
    if len(text) > 19 or not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", text):
        raise ValueError(text)
    return text


def declare_create(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", type=sandbox_name, required=True)
    parser.add_argument("--from", required=True)
    parser.add_argument("--policy")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--auto-providers", action=argparse.BooleanOptionalAction, required=True)
    parser.add_argument("--provider", action="append")
    if service.read().get("detach", True):
        parser.add_argument("--detach", action="store_true", required=True)
    parser.add_argument("tail", nargs="+")


def parse(argv: list[str]) -> argparse.Namespace:
    top = argparse.ArgumentParser("openshell", allow_abbrev=False)
    top.add_argument("--version", action="version", version=f"openshell {service.read()['version']}")
    top.add_argument("--gateway")
    top.add_argument("--gateway-endpoint")
    top.add_argument("--workspace", default="default")
    groups = top.add_subparsers(required=True)
    proxy = groups.add_parser("ssh-proxy", allow_abbrev=False)
    proxy.set_defaults(run=ssh_proxy)
    proxy.add_argument("--server")
    for flag in ("--gateway-name", "--name", "--workspace"):
        proxy.add_argument(flag, required=True)

    commands = groups.add_parser("sandbox").add_subparsers(required=True)
    for run in (get, create, start, delete, ssh_config):
        command = commands.add_parser(run.__name__.replace("_", "-"), allow_abbrev=False)
        command.set_defaults(run=run)
        if run is create:
            declare_create(command)
        else:
            command.add_argument("name", type=sandbox_name)
        if run is get:
            command.add_argument("--output", choices=["json"], required=True)
    return top.parse_args(argv)


def main(argv: list[str]) -> int:
    try:
        options = parse(argv)
    except SystemExit as end:
        return int(end.code or 0)
    with contextlib.suppress(BrokenPipeError):  # a call takes effect even if its caller was killed
        os.write(1, f"{WARNING}\n".encode())
    options.run(options)
    return 0


service.serve(sys.argv[2:], main)
