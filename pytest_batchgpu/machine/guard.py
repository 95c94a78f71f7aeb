"""Runs a command, and makes sure that none of its process tree outlives the parent.

    python guard.py CONTROL_FD GRACE_SECONDS TEMP_DIR TEMP_ROOT COMMAND...

The parent holds the other end of the control socket. Each byte that it sends is a signal for the
whole tree. When the socket closes, which even SIGKILL makes it do, or when the command exits, the
tree is ended, the temporary folder is removed, and the guard exits with the command's status.

If the guard is itself killed, the kernel kills the tree: see Tripwire.

What the tree prints is passed on without the secrets that BATCHGPU_GUARD_SECRETS lists, one a line.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_KILL_TIMEOUT_S = 30
_TRACKER_GRACE_S = 2
_SURVEY_PAUSE = 20
"""The least pause between surveys of the tree, as a multiple of the CPU time that one takes."""
_LINUX = sys.platform == "linux"


class Tripwire:
    """Has the kernel send SIGKILL to a process group when this process ends, in any way.

    Closing one end of a pipe signals the owner of the other, if that end has O_ASYNC. Only we hold
    the two ends, so our death closes them. The kernel refers to the group itself and not to its
    number, so a number that is used again cannot put another program at risk.
    """

    def __init__(self, group: int) -> None:
        self._ends = os.pipe()
        for end in self._ends:  # Either may be closed first.
            with contextlib.suppress(ProcessLookupError):
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def remove(self) -> None:
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)
        for end in self._ends:
            os.close(end)


class Tree:
    def __init__(self, command: list[str], output: int | None) -> None:
        if _LINUX:  # Adopt orphans, so that a daemon cannot leave the tree.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._root = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        self.status: int | None = None
        self._tripwires = {self._root.pid: Tripwire(self._root.pid)} if _LINUX else {}
        self._began = self.survey_at = time.monotonic()

    def survey(self) -> None:
        """Keep one tripwire for each process group of the tree, and plan the next survey.

        Surveys are frequent at first, when most processes start, and slow down to one a second.
        """
        cpu_s = time.process_time()
        groups = {group for _, group in _descendants()} if _LINUX else set()
        for group in self._tripwires.keys() - groups:
            self._tripwires.pop(group).remove()
        for group in groups - self._tripwires.keys():
            self._tripwires[group] = Tripwire(group)
        now = time.monotonic()
        affordable_s = _SURVEY_PAUSE * (time.process_time() - cpu_s)
        self.survey_at = now + max(min(1.0, (now - self._began) / 20), affordable_s)

    def reap(self) -> bool:
        """Collect the dead, and say whether anything is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._root.pid:
                    self.status = self._root.returncode = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def send(self, number: int) -> None:
        """Signal each process once: the root's group together, then those that left it."""
        group = self._root.pid if self.status is None else None
        if group:
            with contextlib.suppress(OSError):
                os.killpg(group, number)
        for process, its_group in _descendants():
            if its_group != group:
                with contextlib.suppress(OSError, psutil.Error):
                    process.send_signal(number)

    def end(self, grace_s: float) -> None:
        kill_at = time.monotonic() + grace_s
        if self.reap():
            self.send(signal.SIGTERM)
        while self.reap() and time.monotonic() < kill_at + _KILL_TIMEOUT_S:
            if time.monotonic() >= kill_at + _TRACKER_GRACE_S:
                self.send(signal.SIGKILL)
            elif time.monotonic() >= kill_at:
                _kill_all_but_trackers()
            time.sleep(0.01)


def _kill_all_but_trackers() -> None:
    """Spare Python's resource trackers, which remove the others' shared memory and then exit."""
    for process, _ in _descendants():
        with contextlib.suppress(psutil.Error):
            if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                process.kill()


def _descendants() -> Iterator[tuple[psutil.Process, int]]:
    """Yield each process below us, with its group."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(ProcessLookupError):
            yield process, os.getpgid(process.pid)


@contextlib.contextmanager
def censored(secrets: list[bytes]) -> Iterator[int | None]:
    """Yield a pipe whose text goes to our output without ``secrets``, or None if there are none.

    Secrets are removed as the log is written, because SIGKILL would prevent a clean-up afterwards.
    """
    if not secrets:
        yield None
        return
    source, sink = os.pipe()

    def copy() -> None:
        held = b""
        while piece := os.read(source, 2**16):
            held += piece
            # Hold back an unfinished line, which may end in half a secret.
            whole = (
                max(held.rfind(b"\n"), held.rfind(b"\r")) + 1 if len(held) < 2**20 else len(held)
            )
            write(held[:whole])
            held = held[whole:]
        write(held)

    def write(text: bytes) -> None:
        for secret in secrets:
            text = text.replace(secret, b"***")
        with contextlib.suppress(OSError):  # A full disk must not block the tree.
            os.write(1, text)

    copier = threading.Thread(target=copy, daemon=True)
    copier.start()
    try:
        yield sink
    finally:
        os.close(sink)
        copier.join(5)


def supervise(tree: Tree, parent: int, control: socket.socket, wakeup: socket.socket) -> None:
    """Pass signals on until the tree has to end."""
    stopping = False
    # A forked copy of the parent can hold the socket open, so watch the parent as well.
    while os.getppid() == parent:
        # A tree that was told to stop keeps its grace period, even if a wrapper script exits.
        if not tree.reap() or (tree.status is not None and not stopping):
            return
        if time.monotonic() >= tree.survey_at:
            tree.survey()
        pause_s = min(0.25, max(0.0, tree.survey_at - time.monotonic()))
        ready = select.select([control, wakeup], [], [], pause_s)[0]
        if wakeup in ready:  # Slurm signals us too, and must not cut the parent's grace short.
            wakeup.recv(4096)
        if control in ready:
            if not (order := control.recv(1)):
                return
            stopping = True
            tree.send(order[0])


def main(control_fd: str, grace_s: str, temp_dir: str, temp_root: str, *command: str) -> int:
    parent = os.getppid()
    secrets = os.environb.pop(b"BATCHGPU_GUARD_SECRETS", b"").splitlines()
    control = socket.socket(fileno=int(control_fd))
    wakeup, notify = socket.socketpair()
    notify.setblocking(False)
    signal.set_wakeup_fd(notify.fileno())
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        with censored(secrets) as output:
            tree = Tree(list(command), output)
            try:
                supervise(tree, parent, control, wakeup)
            finally:
                tree.end(float(grace_s))
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    finally:
        shutil.rmtree(temp_dir, ignore_errors=True)
        if temp_root and os.getppid() != parent:  # Nobody else is left to remove it.
            shutil.rmtree(temp_root, ignore_errors=True)
    status = -signal.SIGKILL if tree.status is None else tree.status
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
