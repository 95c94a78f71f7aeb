"""Starts a Python program as a fork of a process that has already imported its libraries.

Most tests start the product and a server, and importing would be over half of their time. A fork
is still a process of its own, with its own folder, environment and output.
"""

import atexit
import multiprocessing
import os
import runpy
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])


class Fork:
    """Runs ``python *arguments``, with as much of ``subprocess.Popen`` as the tests need."""

    def __init__(self, arguments, *, cwd, env, with_stderr=True):
        ours, theirs = _CONTEXT.Pipe(duplex=False)
        with ours, theirs:
            self._process = _CONTEXT.Process(
                target=_run, args=(arguments, cwd, env, theirs, with_stderr)
            )
            self._process.start()
            self.stdout = os.fdopen(os.dup(ours.fileno()))
        self.pid = self._process.pid
        self.kill = self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def communicate(self):
        with self.stdout:
            output = "" if self.stdout.closed else self.stdout.read()
        self._process.join()
        return output, None


def _run(arguments, cwd, env, output, with_stderr):
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno() if with_stderr else os.open(os.devnull, os.O_WRONLY), 2)
    output.close()
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            sys.path.insert(0, str(cwd))
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            sys.path.insert(0, os.path.dirname(sys.argv[0]))  # noqa: PTH120
            runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()
