"""A stand-in for the OpenShell CLI: openshell.py STATE_FOLDER ARGUMENTS...

Its gateway holds one sandbox, which openshell_server.py serves. The state's keys that a test may set:

    version      "0.1.10" or "0.0.111": the release that the CLI and the server imitate
    outage       "transport", "login" or "workspace": how every call fails
    detach       false for a CLI that is older than `create --detach`
    deny         `create` is refused, and makes nothing
    missing      the images that no registry has
    pulling      for as long as this is true, a new sandbox waits for its image
    workdir      the image's WORKDIR
    image        the files that a new workspace starts with
    config       the name of the CLI's own folder, where it pins host keys
    ssh_config   lines that win over the usual ones
    fail         {"create", "delete" or "resume": how many calls fail}
    sandbox      its "phase"; "next": the phases that later looks will find; "reason": why it is in Error;
                 "broken": every start ends in Error; "lost": its container was deleted behind the gateway's back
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
import time
from pathlib import Path
from typing import Any

from service import Failure, Service, copy_stream

WARNING = "\x1b[33m WARN\x1b[0m openshell_cli: {a newer version is available}"
NOT_FOUND = "Some requested entity was not found"
DEFAULT_IMAGE = "nvcr.io/nvidia/base/ubuntu:24.04"
COMMUNITY = "ghcr.io/nvidia/openshell-community/sandboxes"
NOT_READY = "The system is not in a state required for the operation's execution"

service = Service(Path(sys.argv[1]))
disk = service.folder / "disk"
early = service.read()["version"].startswith("0.0.")


def grpc_error(code: str, message: str) -> Failure:
    """Wrapped so narrowly that the words to look for are split over two lines."""
    lines = textwrap.wrap(f"code: '{code}', message: \"{message}\"", 64)
    return Failure(1, "Error:   \u00d7 " + "\n  │ ".join(lines) + "\n")


def cli_error(text: str) -> Failure:
    return Failure(1, f"Error:   \u00d7 {text}")


def reach_gateway(state: dict[str, Any]) -> None:
    if state.get("outage") == "transport":
        causes = "\n  ├─▶ tcp connect error\n  ╰─▶ Connection refused (os error 111)\n"
        raise cli_error(f"transport error{causes}")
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


def is_bare(image: str) -> bool:
    return not set(image) & set("/:.")


def resolve_image(given: str | None) -> str | None:
    """None is the gateway's default. 0.1.x hands a bare name to the container engine, which finds no such image."""
    if early and is_bare(image := given or "base"):
        return f"{COMMUNITY}/{image}:latest"
    return None if given == DEFAULT_IMAGE else given


def boot(state: dict[str, Any]) -> None:
    sandbox = state["sandbox"]
    if (image := sandbox.get("from")) and (is_bare(image) or image in state.get("missing", [])):
        sandbox.update(phase="Error", reason="ImagePullFailed")
    elif sandbox.get("broken"):
        sandbox.update(phase="Error", reason="ContainerExited")
    else:
        sandbox.update(phase="Ready", reason=None)
        return
    raise cli_error(f"sandbox entered error phase while provisioning: {sandbox['reason']}: {image}")


def create(options: argparse.Namespace) -> None:
    with service.change() as state:
        reach_gateway(state)
        if state.get("sandbox"):
            raise grpc_error("Some entity that we attempted to create already exists", "sandbox already exists")
        if state.get("deny"):
            raise grpc_error("Client specified an invalid argument", "the policy is invalid")
        state["created"] = state.get("created", 0) + 1
        state["sandbox"] = {
            "id": f"id-{state['created']}",
            "name": options.name,
            "phase": "Provisioning",
            "from": resolve_image(getattr(options, "from")),
            "workdir": state.get("workdir", "/sandbox"),
            "may_write_agent": bool(options.policy) and "/agent" in Path(options.policy).read_text(),
        }
        (disk / "sandbox").mkdir(parents=True, exist_ok=True)
        for name, text in state.get("image", {}).items():
            (disk / "sandbox" / name).parent.mkdir(parents=True, exist_ok=True)
            (disk / "sandbox" / name).write_text(text)
    while service.read().get("pulling"):
        time.sleep(0.05)
    with service.change() as state:
        boot(state)
        if state.get("detach", True) and options.tail != ["sleep", "infinity"]:
            state["sandbox"]["phase"] = "Error" if early else "Completed"
        fail_if_asked(state, "create")
    print(f"\x1b[1mCreated sandbox:\x1b[0m {options.name}")


def require_phase(sandbox: dict[str, Any], action: str, *phases: str) -> None:
    if sandbox["phase"] not in phases:
        raise grpc_error(NOT_READY, f"sandbox must be {phases[0]} to {action} (current phase: {sandbox['phase']})")


def start(options: argparse.Namespace) -> None:
    with service.change() as state:
        sandbox = find(state, options.name)
        ended = ["Completed", "Error"] if sandbox.get("reason") == "MainProcessFailed" else ["Completed"]
        require_phase(sandbox, "start", "Stopped", *([] if early else ended))
        boot(state)


def stop(options: argparse.Namespace) -> None:
    with service.change() as state:
        sandbox = find(state, options.name)
        require_phase(sandbox, "stop", "Ready", "Stopped", *([] if early else ["Completed", "Error", "Suspended"]))
        if not sandbox.get("lost"):
            sandbox["phase"] = "Stopped"


def resume(options: argparse.Namespace) -> None:
    with service.change() as state:
        require_phase(find(state, options.name), "resume", "Suspended")
        fail_if_asked(state, "resume")
        boot(state)


def delete(options: argparse.Namespace) -> None:
    with service.change() as state:
        sandbox = find(state, options.name)
        fail_if_asked(state, "delete")
        sandbox.update(phase="Deleting", next=[])
        subprocess.run(["sh", "-c", 'chmod -R u+rwX "$1"; rm -rf "$1"', "sh", disk], check=True, capture_output=True)
    print(f"✓ Deleted sandbox {options.name}" if early else "deletion accepted; cleanup is pending")


def host_alias(options: argparse.Namespace) -> str:
    return f"openshell-{options.name}.{options.workspace}"


def ssh_config(options: argparse.Namespace) -> None:
    """Built locally, so it succeeds for a missing sandbox too."""
    gateway = options.gateway or options.gateway_endpoint or "local"
    proxy = ["ssh-proxy", "--gateway-name", gateway, "--name", options.name, "--workspace", options.workspace]
    checking = ["StrictHostKeyChecking no", "UserKnownHostsFile /dev/null"]
    if not early:
        known_hosts = service.folder / service.read().get("config", "config") / "known_hosts" / host_alias(options)
        proxy += ["--known-hosts", str(known_hosts)]
        checking = [
            "StrictHostKeyChecking yes",
            f'UserKnownHostsFile "{known_hosts}"',
            f"HostKeyAlias {host_alias(options)}",
            "HostKeyAlgorithms ssh-ed25519",
            "VerifyHostKeyDNS no",
            "UpdateHostKeys no",
        ]
    lines = [
        *service.read().get("ssh_config", []),
        "User sandbox",
        *checking,
        "GlobalKnownHostsFile /dev/null",
        "LogLevel ERROR",
        "ServerAliveInterval 15",
        "ServerAliveCountMax 3",
        f"ProxyCommand {shlex.join([str(service.folder / 'openshell'), *proxy])}",
    ]
    print(f"Host {host_alias(options)}", *lines, sep="\n    ")


def ssh_proxy(options: argparse.Namespace) -> None:
    if "://" in options.gateway_name and not options.server:
        raise cli_error(f"Unknown gateway '{options.gateway_name}'")
    with service.change() as state:
        if find(state, options.name)["phase"] != "Ready":
            raise grpc_error(NOT_READY, "sandbox is not ready")
    if not early:
        options.known_hosts.parent.mkdir(parents=True, exist_ok=True)
        draft = options.known_hosts.with_name(f"draft-{os.getpid()}")
        key = (service.folder / "host-key.pub").read_text()
        draft.write_text(f"# Managed by OpenShell\n{host_alias(options)} {key}")
        draft.replace(options.known_hosts)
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
    parser.add_argument("--from")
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
    if not early:
        proxy.add_argument("--known-hosts", type=Path, required=True)
    for flag in ("--gateway-name", "--name", "--workspace"):
        proxy.add_argument(flag, required=True)

    commands = groups.add_parser("sandbox").add_subparsers(required=True)
    for run in (get, create, start, stop, delete, ssh_config, *([] if early else [resume])):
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
