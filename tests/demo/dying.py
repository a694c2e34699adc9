"""`python dying.py EVENT TEXT N ARGUMENT...` is `waypost ARGUMENT...`, killed at a chosen moment.

That is the Nth audit event of this name with TEXT among its arguments. Every call of git is noted in git.log.
"""

import itertools
import os
import signal
import sys

from waypost.cli import main

wanted, text, nth, *arguments = sys.argv[1:]
count = itertools.count(1)
log = os.open("git.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def watch(event, details):
    if event == wanted and text in str(details) and next(count) == int(nth):
        os.kill(os.getpid(), signal.SIGKILL)
    if event == "subprocess.Popen":
        os.write(log, f"{details[1]}\n".encode())


sys.addaudithook(watch)
sys.exit(main(arguments))
