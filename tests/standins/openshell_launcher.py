"""The last step before a command of the OpenShell stand-in.

    openshell_launcher.py PID_FD terminal|pipes WRITABLE... -- ARGV...

It runs inside the sandbox's mounts, gives the command a process group of its own, writes its number to PID_FD, and
applies the default policy's Landlock rules.
"""

import ctypes
import fcntl
import os
import signal
import struct
import sys
import termios

# These numbers are the same on every CPU.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
PATH_BENEATH = 1
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
ALL_OF_ABI_2 = (1 << 14) - 1
READABLE = ["/usr", "/lib", "/proc", "/etc", "/dev/urandom"]

libc = ctypes.CDLL(None, use_errno=True)


def call(number: int, *arguments: int | bytes) -> int:
    result: int = libc.syscall(number, *(ctypes.c_long(it) if isinstance(it, int) else it for it in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), "the OpenShell stand-in needs Landlock (Linux 5.19 or later)")
    return result


def restrict(writable: list[str]) -> None:
    ruleset = call(CREATE_RULESET, struct.pack("Q", ALL_OF_ABI_2), 8, 0)
    for paths, rights in ((READABLE, EXECUTE | READ_FILE | READ_DIR), ([*writable, "/dev/null"], ALL_OF_ABI_2)):
        for path in paths:
            allowed = rights if os.path.isdir(path) else rights & (EXECUTE | WRITE_FILE | READ_FILE)
            call(ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", allowed, os.open(path, os.O_PATH)), 0)
    call(RESTRICT_SELF, ruleset, 0)


def main(pid_fd: str, streams: str, *rest: str) -> None:
    if streams == "terminal":
        os.setsid()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    else:
        os.setpgid(0, 0)
    with open(int(pid_fd), "w") as report:
        report.write(str(os.getpid()))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    for ignored_by_a_background_job in (signal.SIGINT, signal.SIGQUIT):  # as a script may start the supervisor
        signal.signal(ignored_by_a_background_job, signal.SIG_IGN)
    os.environ.pop("LC_CTYPE", None)  # Python's own addition
    dashes = rest.index("--")
    restrict(list(rest[:dashes]))
    os.execv(rest[dashes + 1], rest[dashes + 1 :])


main(*sys.argv[1:])
