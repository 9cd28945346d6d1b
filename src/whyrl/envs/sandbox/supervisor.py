"""Process 1 of a sandbox: runs one command at a time, and holds it to its limits.

Nothing inside can signal process 1, and when it ends the kernel ends all the others. It ends when its input does, so no
sandbox outlives whyrl, however whyrl dies. This file's text is run by the sandbox's Python, which may be as old as 3.5.

A request is a line of JSON and then `size` bytes of input. A reply is a line of JSON and then `size` bytes of output.
"""

import ctypes
import json
import os
import resource
import select
import signal
import struct
import sys
import time
from contextlib import suppress

TICK = 0.02  # seconds between two looks at memory and processes
POLLRDHUP = 0x2000  # `select` has no name for it before Python 3.6
FILE_COST = 4096  # an empty file takes no room in a tmpfs, but it does take the kernel's memory
# By machine: its audit id, prlimit64, and the calls that hold memory which belongs to no process (memfd_create,
# memfd_secret, shmget, semget, msgget) or reach the user's keyring (add_key, request_key, keyctl).
SYSCALLS = {
    "x86_64": (0xC000003E, 302, (319, 447, 29, 64, 68, 248, 249, 250)),
    "aarch64": (0xC00000B7, 261, (279, 447, 194, 190, 186, 217, 218, 219)),
}


def main(settings: dict) -> None:
    harden()
    opened = [
        os.open(path, os.O_RDONLY) for path in settings["writable"]
    ]  # by descriptor, since a command can move them
    settings["disks"] = list({os.fstat(each).st_dev: each for each in opened}.values())
    os.makedirs(settings["environment"]["HOME"], exist_ok=True)  # noqa: PTH103 (pathlib is slow to import)
    reply({}, b"")
    for line in sys.stdin.buffer:
        request = json.loads(line.decode())
        if request.get("attach"):
            attach(request, settings)
        reply(*run(request, sys.stdin.buffer.read(request["size"]), settings))


def reply(header: dict, output: bytes) -> None:
    sys.stdout.buffer.write(json.dumps(dict(header, size=len(output))).encode() + b"\n" + output)
    sys.stdout.buffer.flush()


def harden() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only the signals that it handles
    prctl(4, 0)  # PR_SET_DUMPABLE: commands run as the same user, and must not trace this process or open its files
    prctl(38, 1)  # PR_SET_NO_NEW_PRIVS
    if os.uname().machine in SYSCALLS:
        rules = seccomp_rules(*SYSCALLS[os.uname().machine])
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
        header = ctypes.create_string_buffer(struct.pack("HP", len(rules), ctypes.addressof(program)))
        prctl(22, 2, ctypes.addressof(header))  # PR_SET_SECCOMP, with a filter


def seccomp_rules(machine: int, prlimit: int, refused: tuple) -> list:
    """Classic BPF. A jump gives the number of rules to skip if its test holds, and if it does not."""
    load, if_equal, if_at_least = 0x20, 0x15, 0x35
    refuse, allow = (0x06, 0, 0, 0x50000 | 38), (0x06, 0, 0, 0x7FFF0000)  # ENOSYS makes libraries fall back
    rules = [(load, 0, 0, 4), (if_equal, 1, 0, machine), refuse]  # 32-bit calls have other numbers,
    rules += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), refuse]  # and so have x32's
    for number in refused:
        rules += [(if_equal, 0, 1, number), refuse]
    # Nobody may lower the limits of process 1.
    return [*rules, (if_equal, 0, 3, prlimit), (load, 0, 0, 16), (if_equal, 0, 1, 1), refuse, allow]


def prctl(*arguments: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:5])):
        raise OSError(ctypes.get_errno(), "prctl {} failed".format(arguments[0]))


def run(request: dict, given: bytes, settings: dict) -> tuple:
    (child_in, feed), (drain, child_out) = os.pipe(), os.pipe()
    most_files = max(files(settings["disks"]), settings["disk"] // FILE_COST)  # past the limit, one can still clean up
    child = os.fork()
    if not child:
        become(request["command"], child_in, child_out, child_out, settings)
    os.close(child_in)
    os.close(child_out)
    os.set_blocking(feed, False)
    unsent, output, reading, writing = memoryview(given), bytearray(), [0, drain], [feed]
    status = limit = None
    started = looked = time.monotonic()
    while status is None and limit is None:
        readable, writable, _ = select.select(reading, writing, [], TICK if drain in reading else TICK / 20)
        if 0 in readable:  # the host says nothing during a command, so it has hung up
            os._exit(0)
        if drain in readable:
            chunk = os.read(drain, 1 << 16)
            output += chunk
            reading = reading if chunk else [0]
        if writable:
            try:
                unsent = unsent[os.write(feed, unsent[: 1 << 16]) :]
            except BrokenPipeError:
                unsent = unsent[:0]
            if not unsent:
                os.close(writing.pop())
        status, now = reap(child), time.monotonic()
        if len(output) > request["max_output"]:
            limit = "output"
        elif status is None and now - started > request["timeout"]:
            limit = "time"
        elif now - looked >= TICK:
            limit, looked = exceeded(settings, most_files), now
    end_all()
    os.set_blocking(drain, False)
    with suppress(BlockingIOError):
        output += os.read(drain, 1 << 20)  # the most that a pipe holds
    for descriptor in (drain, *writing):
        os.close(descriptor)
    limit = "output" if len(output) > request["max_output"] else limit
    return {"status": 137 if limit else status, "limit": limit}, bytes(output[: request["max_output"]])


def attach(request: dict, settings: dict) -> None:
    """Gives a last command this process's own input and output. The sandbox ends with it, or at any limit."""
    most_files = max(files(settings["disks"]), settings["disk"] // FILE_COST)
    reply({}, b"")
    child = os.fork()
    if not child:
        become(request["command"], 0, 1, os.open(os.devnull, os.O_WRONLY), settings)
    hang_up, deadline = select.poll(), time.monotonic() + request["timeout"]
    hang_up.register(0, POLLRDHUP)
    while reap(child) is None and time.monotonic() < deadline and not exceeded(settings, most_files):
        if hang_up.poll(1000 * TICK):
            break
    os._exit(0)


def become(command: str, stdin: int, stdout: int, stderr: int, settings: dict) -> None:
    try:
        for source, target in ((stdin, 0), (stdout, 1), (stderr, 2)):
            os.dup2(source, target)
        os.setsid()
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        for name, wanted in settings["rlimits"].items():
            hard = resource.getrlimit(getattr(resource, name))[1]
            most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(getattr(resource, name), (most, most))
        os.chdir(settings["folder"])
        # A container engine adds the user's proxies, passwords and all, to the image's variables.
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        os.execve("/bin/bash", ["bash", "-c", command], dict(inherited, **settings["environment"]))
    except (OSError, ValueError) as error:
        os.write(2, "The shell could not start: {}\n".format(error).encode())
    finally:
        os._exit(126)


def reap(child: int) -> "int | None":
    """Collects every process that has ended. The status is that of `child`, if it is among them."""
    found = None
    with suppress(ChildProcessError):
        for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
            if pid == child:
                found = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return found


def end_all() -> None:
    with suppress(ProcessLookupError, ChildProcessError):
        while True:
            os.kill(-1, signal.SIGKILL)  # from process 1: everybody else in the sandbox
            os.wait()


def exceeded(settings: dict, most_files: int) -> "str | None":
    """The kernel limits each process by itself. These are the sums."""
    memory = threads = 0
    for pid in os.listdir("/proc"):  # noqa: PTH208
        if pid.isdigit() and pid != "1":
            with suppress(OSError, IndexError):  # it has just ended
                tasks = os.listdir("/proc/{}/task".format(pid))  # noqa: PTH208
                threads += len(tasks)
                status = "/proc/{}/task/{}/status".format(pid, tasks[-1])  # the first thread may be dead
                with open(status, "rb") as lines:  # noqa: PTH123
                    kept = (line for line in lines if line.startswith((b"RssAnon", b"RssShmem", b"VmSwap", b"VmPTE")))
                    memory += 1024 * sum(int(line.split()[1]) for line in kept)
    if memory > settings["memory"]:
        return "memory"
    if threads > settings["processes"]:
        return "processes"
    return "disk" if files(settings["disks"]) > most_files else None


def files(disks: list) -> int:
    return sum(system.f_files - system.f_ffree for system in map(os.statvfs, disks))


if __name__ == "__main__":
    if os.getpid() != 1:  # anywhere else, `end_all` would end everything that the user has running
        sys.exit("This runs only as process 1 of a sandbox.")
    main(json.loads(sys.argv[1]))
