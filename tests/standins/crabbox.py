"""A stand-in for the Crabbox CLI with the Daytona provider: crabbox.py STATE_FOLDER ARGUMENTS...

Its machines are home folders behind a real sshd. Like Daytona's gateway, it passes on neither stderr, nor the end
of stdin, nor exit codes. The state's keys that a test may set:

    version      one below 0.57 has no `exec`
    provider     the one that its configuration names; "" for none
    snapshot     false if its configuration names no snapshot, so that a class is needed
    logged_out   it has no key for Daytona
    labels       false for an `inspect` that shows none
    outage       the provider's API is down
    deny         the policy refuses direct leases
    over_quota   the provider refuses to create a machine, which leaves a claim that nothing ever resolves
    grace        for how many seconds an expired machine is not yet deleted
    fail         {"warmup" or "stop": how many calls fail half way}
"""

import argparse
import contextlib
import fcntl
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from service import Failure, Service, copy_stream

SECRET = "dtn_secret_token"
UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
UNRESOLVED = "lease {} remains unresolved; no replacement allocated"

service = Service(Path(sys.argv[1]))
Lease = dict[str, Any]


def lease_id(text: str) -> str:
    if not re.fullmatch(r"cbx_[a-f0-9]{12}", text):
        raise ValueError(text)
    return text


def seconds(text: str) -> float:
    if not (parts := re.fullmatch(r"(\d+)(ms|s|m|h)", text)):
        raise ValueError(text)
    return int(parts[1]) * UNITS[parts[2]]


def parser(name: str) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(f"crabbox {name}", allow_abbrev=False)
    arguments.add_argument("--provider")
    return arguments


def select_provider(flag: str | None, identity: str | None = None) -> str:
    """The flag's, else that of the lease's claim, else the configuration's."""
    state = service.read()
    provider: str = flag or ("daytona" if identity in state["leases"] else state.get("provider", "daytona"))
    if not provider:
        raise Failure(2, "no provider selected")
    return provider


def reach_daytona(flag: str | None, identity: str) -> None:
    if (provider := select_provider(flag, identity)) != "daytona":
        raise Failure(2, f"provider={provider} does not support fixed leases")
    if service.read().get("logged_out"):
        raise Failure(3, "provider=daytona requires DAYTONA_API_KEY, DAYTONA_JWT_TOKEN, or a Daytona CLI profile")


@contextlib.contextmanager
def claim_fence(identity: str, kind: int) -> Iterator[None]:
    """No queue and no deadline, so overlapping execs starve a writer."""
    with (service.folder / f"{identity}.claim").open("w") as claim:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(claim, kind | fcntl.LOCK_NB)
                break
            time.sleep(0.01)
        yield


def is_deleted(state: dict[str, Any], lease: Lease) -> bool:
    return bool(lease["state"] != "released" and time.time() > lease["expires"] + state.get("grace", 0))


def fails_half_way(state: dict[str, Any], call: str) -> bool:
    left = state.setdefault("fail", {}).get(call, 0)
    state["fail"][call] = max(0, left - 1)
    return bool(left)


def release(lease: Lease) -> None:
    lease["state"] = "released"
    subprocess.run(["sh", "-c", 'chmod -R u+rwX "$1"; rm -rf "$1"', "sh", lease["home"]], check=True)


def check(argv: list[str]) -> int:
    arguments = parser("exec")
    arguments.add_argument("--check", action="store_true")
    provider = select_provider(arguments.parse_args(argv).provider)
    abilities = {"execution": provider in ("daytona", "half"), "currentRepoStop": provider == "daytona"}
    print(json.dumps({"provider": provider, "target": "linux", **abilities}))
    return 0


def check_replay(state: dict[str, Any], lease: Lease, identity: str, intent: dict[str, Any]) -> None:
    if lease["state"] == "released":
        raise Failure(4, f"lease_id_conflict: {identity} is terminal and cannot be replayed")
    if state.get("outage") or is_deleted(state, lease) or lease["state"] == "unresolved":
        raise Failure(1, UNRESOLVED.format(identity))
    if time.time() > lease["expires"]:
        raise Failure(4, f"lease_id_conflict: {identity} has expired")
    if lease["repository"] != os.getcwd():
        raise Failure(4, f"lease_id_conflict: {identity} is bound to another repository")
    if lease["intent"] != intent:
        raise Failure(4, f"lease_id_conflict: {identity} is bound to another create intent")
    if lease["state"] == "destroying":
        raise Failure(4, f"lease {identity} has entered cleanup")


def allocate(state: dict[str, Any], identity: str, intent: dict[str, Any]) -> Lease:
    if state.get("outage"):
        raise Failure(1, UNRESOLVED.format(identity))
    # A test must know the first machine's folder before there is a lease.
    home = state["home"]
    if any(
        other["home"] == home and other["state"] not in ("released", "unresolved") for other in state["leases"].values()
    ):
        home += f"-{identity}"
    os.makedirs(home, exist_ok=True)
    times = {"touched": time.time(), "expires": time.time() + intent["ttl"]}
    return {"state": "creating", "intent": intent, "repository": os.getcwd(), "home": home, **times}


def warmup(argv: list[str]) -> int:
    arguments = parser("warmup")
    arguments.add_argument("--class")
    arguments.add_argument("--lease-id", type=lease_id, required=True)
    arguments.add_argument("--slug", required=True)
    arguments.add_argument("--keep", action="store_true", required=True)
    arguments.add_argument("--ttl", type=seconds, default=1800)
    arguments.add_argument("--idle-timeout", type=seconds, default=1800)
    intent = vars(arguments.parse_args(argv))
    identity = intent.pop("lease_id")
    reach_daytona(intent.pop("provider"), identity)
    if not intent["class"] and not service.read().get("snapshot", True):
        raise Failure(2, "provider=daytona requires --daytona-snapshot or daytona.snapshot")
    if intent["class"] not in (None, "tiny", "small", "standard", "fast", "large", "beast"):
        raise Failure(2, f"provider=daytona has no class profile for class={intent['class']}")
    for stream in (1, 2):
        with contextlib.suppress(BrokenPipeError):
            os.write(stream, f"ssh {SECRET}@gateway\n".encode())
    with claim_fence(identity, fcntl.LOCK_EX), service.change() as state:
        if state.get("deny"):
            raise Failure(2, "refused by policy (directLeases: deny)")
        if identity in state["leases"]:
            check_replay(state, state["leases"][identity], identity, intent)
        else:
            state["leases"][identity] = allocate(state, identity, intent)
            if state.get("over_quota"):
                state["leases"][identity]["state"] = "unresolved"
                raise Failure(1, f"Daytona create outcome uncertain; replay or stop fixed lease {identity}: 403")
        if fails_half_way(state, "warmup"):
            raise Failure(5, "timed out waiting for the sandbox")
        state["leases"][identity].update(state="started", touched=time.time())
    return 0


def inspect(argv: list[str]) -> int:
    arguments = parser("inspect")
    arguments.add_argument("--id", type=lease_id, required=True)
    arguments.add_argument("--json", action="store_true", required=True)
    options = arguments.parse_args(argv)
    reach_daytona(options.provider, identity := options.id)
    with service.change() as state:
        if state.get("outage"):
            claimed = identity in state["leases"]
            raise Failure(1, UNRESOLVED.format(identity) if claimed else "daytona: connection refused")
        if not (lease := state["leases"].get(identity)):
            raise Failure(4, "daytona sandbox not found")
        if lease["state"] == "unresolved":
            raise Failure(1, UNRESOLVED.format(identity))
        if is_deleted(state, lease):
            release(lease)
    ttl, idle_timeout = lease["intent"]["ttl"], lease["intent"]["idle_timeout"]
    expires = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(min(lease["expires"], lease["touched"] + idle_timeout)))
    view = {"id": identity, "provider": "daytona", "state": lease["state"], "expiresAt": expires}
    if state.get("labels", True):
        labels = {"created_at": lease["expires"] - ttl, "ttl_secs": ttl, "idle_timeout_secs": idle_timeout}
        view["labels"] = {name: str(int(value)) for name, value in labels.items()}
    print(json.dumps(view))
    return 0


def stop(argv: list[str]) -> int:
    arguments = parser("stop")
    arguments.add_argument("--current-repo", action="store_true", required=True)
    arguments.add_argument("--id", type=lease_id, required=True)
    options = arguments.parse_args(argv)
    reach_daytona(options.provider, identity := options.id)
    with claim_fence(identity, fcntl.LOCK_EX), service.change() as state:
        lease = state["leases"].get(identity)
        if lease and lease["state"] == "released":
            return 0
        if lease and lease["state"] == "unresolved":
            raise Failure(1, UNRESOLVED.format(identity))
        if not lease or lease["state"] == "creating":
            raise Failure(4, f"no completed claim for {identity}")
        if lease["repository"] != os.getcwd():
            raise Failure(2, f"lease {identity} is claimed by repo {lease['repository']}")
        if state.get("outage"):
            raise Failure(1, "daytona: connection refused")
        lease["state"] = "destroying"
        if fails_half_way(state, "stop"):
            raise Failure(1, "daytona: internal error")
        release(lease)
    return 0


def admit(state: dict[str, Any], identity: str) -> Lease:
    lease: Lease | None = state["leases"].get(identity)
    if not lease or lease["state"] == "released":
        raise Failure(2, "exec requires an existing, resource-bound repository claim")
    if lease["repository"] != os.getcwd():
        raise Failure(2, f"lease {identity} is claimed by repo {lease['repository']}")
    if state.get("outage") or is_deleted(state, lease):
        raise Failure(1, UNRESOLVED.format(identity))
    if lease["state"] == "creating":
        raise Failure(4, "exec requires a completed fixed-ID Daytona lease")
    if lease["state"] == "destroying":
        raise Failure(4, f"lease {identity} has entered cleanup")
    lease.update(state="started", touched=time.time())
    return lease


def execute(argv: list[str]) -> int:
    if "--" not in argv[:-1]:
        raise Failure(2, "usage: crabbox exec --id ID [--pty] -- COMMAND")
    arguments = parser("exec")
    arguments.add_argument("--id", type=lease_id, required=True)
    arguments.add_argument("--pty", action="store_true")
    options, command = arguments.parse_args(argv[: argv.index("--")]), argv[argv.index("--") + 1 :]
    if os.isatty(0):
        raise Failure(2, "exec requires piped or redirected stdin")
    reach_daytona(options.provider, options.id)
    with claim_fence(options.id, fcntl.LOCK_SH):
        with service.change() as state:
            home = shlex.quote(admit(state, options.id)["home"])
        line = f"cd {home}; export HOME={home}; printf 'Welcome to Daytona'; exec {shlex.join(command)}"
        ssh = subprocess.Popen(
            ["ssh", "-F", state["ssh_config"], "-tt" if options.pty else "-T", "box", line],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert ssh.stdin
        os.close(1)
        signal.signal(signal.SIGTERM, lambda *_: ssh.terminate())
        threading.Thread(target=copy_stream, args=(0, ssh.stdin.fileno()), daemon=True).start()
        ssh.wait()
    return 255


def main(argv: list[str]) -> int:
    version = service.read().get("version", "0.85.1")
    if argv == ["--version"]:
        print(version)
        return 0
    commands = {"warmup": warmup, "inspect": inspect, "stop": stop}
    if version >= "0.57":
        commands["exec"] = check if argv[1:2] == ["--check"] else execute
    if not argv or argv[0] not in commands:
        raise Failure(2, f"unknown command {argv[:1]}")
    return commands[argv[0]](argv[1:])


service.serve(sys.argv[2:], main)
