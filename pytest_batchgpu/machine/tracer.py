"""Runs a command, and stops it before each change to the files in a folder. It needs Linux 5.3.

    python tracer.py FOLDER COMMAND...

Standard input is a socket. For each change the tracer sends a line of JSON, such as
``[1234, "rename", "state/next"]`` with the thread's id, and lets it happen when a byte comes back.
It exits with the command's status.

A seccomp filter picks out the system calls, and ptrace holds the thread. strace can inject a kill
too, but it counts calls for each thread apart, and cannot match a path that is chosen at random.
"""

import ctypes
import json
import os
import platform
import signal
import struct
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

_TRACEME = 0
_CONT = 7
_SETOPTIONS = 0x4200
_GET_SYSCALL_INFO = 0x420E
_OPTIONS = 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
"""Follow fork, vfork, clone, exec and seccomp, and kill every tracee when the tracer ends."""
_EVENT_SECCOMP = 7
_ALL_THREADS = 0x40000000
_AT_FDCWD = -100
_SET_SECCOMP = 22
_SET_NO_NEW_PRIVS = 38
_MODE_FILTER = 2
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_TRACE = 0x7FF00000
_TEXT = (".jsonl", ".ndjson", ".csv", ".tsv")


class Syscall(NamedTuple):
    """A system call's numbers, and which of its arguments say what."""

    x86_64: int
    aarch64: int | None
    operation: str
    descriptor: int | None = None
    """The file, or the folder that ``path`` starts from."""
    path: int | None = None
    flags: int | None = None


_WRITE = Syscall(1, 64, "write", 0)
_CALLS = [
    _WRITE,
    Syscall(18, 68, "write", 0),  # pwrite64
    Syscall(20, 66, "write", 0),  # writev
    Syscall(296, 70, "write", 0),  # pwritev
    Syscall(328, 287, "write", 0),  # pwritev2
    Syscall(40, 71, "write", 0),  # sendfile
    Syscall(326, 285, "write", 2),  # copy_file_range
    Syscall(74, 82, "sync", 0),  # fsync
    Syscall(75, 83, "sync", 0),  # fdatasync
    Syscall(77, 46, "truncate", 0),  # ftruncate
    Syscall(76, 45, "truncate", path=0),
    Syscall(2, None, "open", path=0, flags=1),
    Syscall(257, 56, "open", 0, 1, flags=2),  # openat
    Syscall(85, None, "open", path=0),  # creat
    Syscall(83, None, "create", path=0),  # mkdir
    Syscall(258, 34, "create", 0, 1),  # mkdirat
    Syscall(86, None, "create", path=1),  # link
    Syscall(265, 37, "create", 2, 3),  # linkat
    Syscall(82, None, "rename", path=1),
    Syscall(264, 38, "rename", 2, 3),  # renameat
    Syscall(316, 276, "rename", 2, 3),  # renameat2
    Syscall(87, None, "unlink", path=0),
    Syscall(263, 35, "unlink", 0, 1),  # unlinkat
    Syscall(84, None, "unlink", path=0),  # rmdir
]
_libc = ctypes.CDLL(None, use_errno=True)


def main(folder: str, *command: str) -> int:
    numbers = {getattr(call, platform.machine()): call for call in _CALLS}
    calls = {number: call for number, call in numbers.items() if number is not None}
    if (root := os.fork()) == 0:
        _become(command, list(calls))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The command decides what that means.
    os.waitpid(root, 0)
    _system("ptrace", _SETOPTIONS, root, 0, _OPTIONS)
    thread = root
    forwarded = 0
    while True:
        _libc.ptrace(*map(ctypes.c_long, (_CONT, thread, 0, forwarded)))  # It may be gone.
        thread, status = os.waitpid(-1, _ALL_THREADS)
        if thread == root and not os.WIFSTOPPED(status):
            code = os.waitstatus_to_exitcode(status)
            return 128 - code if code < 0 else code
        event = status >> 16
        number = os.WSTOPSIG(status)
        forwarded = 0 if event or number == signal.SIGSTOP else number  # New threads start stopped.
        if event == _EVENT_SECCOMP and (change := _change(thread, calls, Path(folder))):
            os.write(0, json.dumps([thread, *change]).encode() + b"\n")
            if not os.read(0, 1):
                return 1


def _become(command: tuple[str, ...], numbers: list[int]) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        _system("ptrace", _TRACEME, 0, 0, 0)
        os.kill(os.getpid(), signal.SIGSTOP)
        jumps = [(_JUMP_IF_EQUAL, len(numbers) - n, 0, each) for n, each in enumerate(numbers)]
        program = [(_LOAD, 0, 0, 0), *jumps, (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _TRACE)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *op) for op in program))
        header = ctypes.create_string_buffer(
            struct.pack("HP", len(program), ctypes.addressof(code))
        )
        _system("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _system("prctl", _SET_SECCOMP, _MODE_FILTER, ctypes.addressof(header), 0, 0)
        os.execvp(command[0], command)
    except OSError as error:
        print(f"Cannot trace {command[0]}: {error.strerror}", file=sys.stderr)
    os._exit(127)


def _change(thread: int, calls: dict[int, Syscall], folder: Path) -> tuple[str, str] | None:
    """Return what the stopped thread is about to do, and to which of the folder's files."""
    try:
        info = ctypes.create_string_buffer(88)
        _system("ptrace", _GET_SYSCALL_INFO, thread, len(info), ctypes.addressof(info))
        number, *arguments = struct.unpack_from("7Q", info, 24)
        call = calls[number]
        flags = os.O_CREAT | os.O_TRUNC if call.flags is None else arguments[call.flags]
        if not flags & (os.O_CREAT | os.O_TRUNC):
            return None
        file = _file(thread, call, arguments)
        if not (file.is_relative_to(folder) and (operation := _effect(call, flags, file))):
            return None
        if call is _WRITE and file.suffix in _TEXT and arguments[2]:
            ends_a_line = _read(thread, arguments[1] + arguments[2] - 1, 1) == b"\n"
            operation = "write" if ends_a_line else "write-part"
        return operation, str(file.relative_to(folder))
    except (OSError, KeyError, ValueError):  # The thread is gone, or its call is about to fail.
        return None


def _effect(call: Syscall, flags: int, file: Path) -> str | None:
    if call.operation == "open" and file.exists():
        return "truncate" if flags & os.O_TRUNC and file.stat().st_size else None
    if call.operation in ("open", "create"):
        return None if file.exists() else "create"
    return call.operation if call.operation != "unlink" or file.exists() else None


def _file(thread: int, call: Syscall, arguments: list[int]) -> Path:
    name = b"" if call.path is None else _read(thread, arguments[call.path], 4096)
    number = (
        _AT_FDCWD if call.descriptor is None else ctypes.c_int(arguments[call.descriptor]).value
    )
    start = Path(f"/proc/{thread}", "cwd" if number == _AT_FDCWD else f"fd/{number}")
    if call.path is None:
        return start.readlink()
    return (start / os.fsdecode(name.partition(b"\0")[0])).resolve()


def _read(thread: int, address: int, size: int) -> bytes:
    with Path(f"/proc/{thread}/mem").open("rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _system(name: str, *arguments: int) -> None:
    if getattr(_libc, name)(*map(ctypes.c_long, arguments)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
