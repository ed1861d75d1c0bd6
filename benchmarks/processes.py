"""Child processes of gpu-check, which may crash or hang without ending the run."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time

from benchmarks import rows

READY = "== prepared"  # what a case prints when it has compiled, and waits for its turn
TIMED_OUT = 124
OUTPUT_KEPT = 6000  # characters


class Process:
    """Python with these arguments, started at once. `variables` are added to its environment."""

    def __init__(self, arguments, *, folder=rows.ROOT, variables=None):
        path = os.pathsep.join(filter(None, [str(rows.ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"} | (variables or {})
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,  # so that its own children can be stopped with it
        )
        self.began = time.monotonic()

    def output(self):
        """Return what it has printed so far, without this machine's paths."""
        descriptor = self._log.fileno()
        text = os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")
        text = text.replace(sys.prefix, "PREFIX").replace(str(rows.ROOT), ".")
        return text.replace(os.path.expanduser("~") + "/", "~/")  # noqa: PTH111

    def has_ended(self):
        return self._child.poll() is not None

    def is_ready(self):
        return READY in self.output()

    def release(self):
        """Let a case that waits for its turn go on."""
        self.began = time.monotonic()
        self._child.stdin.close()

    def finish(self, deadline):
        """Wait until it ends, or stop it at the deadline. Return its exit status."""
        try:
            return self._child.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return TIMED_OUT
        finally:
            self.kill()

    def kill(self):
        """Stop it and its children. Their results are on disk already."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        self._child.stdin.close()
