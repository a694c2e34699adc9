"""Install missing servers into .tools/ where that is possible without root, and name the others.

python -m tests.servers.install [NAME ...]
"""

import platform
import shutil
import subprocess
import sys

from tests.servers.tools import TOOLS, find


def conda(folder, package):
    options = "--yes --quiet --override-channels --channel conda-forge"
    return ["micromamba", "create", *options.split(), "--prefix", TOOLS / folder, package]


def npm(folder, package):
    options = "--ignore-scripts --no-audit --no-fund --loglevel=error"
    return ["npm", "install", *options.split(), "--prefix", TOOLS / folder, package]


# Restate's platform packages hold only the server; the package that wraps them adds analytics.
CPU = {"x86_64": "x64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())

INSTALLERS = {
    "initdb": conda("postgres", "postgresql"),
    "pgbouncer": conda("pgbouncer", "pgbouncer"),
    "temporal": conda("temporal", "temporalio-cli"),
    "restate-server": npm("restate", f"@restatedev/restate-server-{sys.platform}-{CPU}@1.8"),
    "chromium": None,
}


def install(name):
    """Install a program, or return why not."""
    command = INSTALLERS[name]
    if command is None:
        return "install it with your system's package manager"
    installer, *_, package = command
    if not shutil.which(installer):
        return f"put it on PATH, or install {installer} so that it can be fetched"
    print(f"Installing {package} into {TOOLS}", file=sys.stderr)
    subprocess.run(command, stdout=sys.stderr)
    return None if find(name) else f"{installer} could not install {package}; put it on PATH"


if __name__ == "__main__":
    for name in sys.argv[1:] or INSTALLERS:
        if not find(name) and (reason := install(name)):
            print(f"Going on without {name}: {reason}.", file=sys.stderr)
