"""A child process that cannot outlive this one, however this one ends."""

import subprocess

# It waits for its input to close, which the system sees to even after SIGKILL, and then signals its own group.
_GUARD = "trap '' HUP INT QUIT TERM; read _; kill -s \"$0\" 0; kill -s CONT 0"


class Tethered(subprocess.Popen):
    """It and whatever it starts get `last_signal` when this process dies, or `end` is called."""

    def __init__(self, command, *, last_signal="KILL", **options):
        self._guard = subprocess.Popen(["sh", "-c", _GUARD, last_signal], stdin=subprocess.PIPE, process_group=0)
        try:
            super().__init__(command, **{"stdin": subprocess.DEVNULL} | options, process_group=self._guard.pid)
        except BaseException:
            self._guard.communicate()
            raise

    def end(self):
        self._guard.stdin.close()
        self._guard.wait()
        self.wait()

    def __exit__(self, *details):
        self.end()
        super().__exit__(*details)
