# shellcheck shell=bash
# Sourced by the other scripts. Finds or installs uv, and defines $root, $venv and `install_packages`.

root=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# uv would replace .venv to change its Python, so a chosen Python gets an environment of its own.
venv=$root/.venv
if [ -n "${UV_PYTHON:-}" ]; then
    venv=$root/.tools/venvs/${UV_PYTHON//[^[:alnum:].]/-}
fi

install_uv() {
    echo "Installing uv into $root/.tools/uv" >&2
    if python3 -m pip --version >/dev/null 2>&1; then
        python3 -m pip install --quiet --only-binary :all: --upgrade --target "$root/.tools/uv" uv
    elif python3 -m venv --clear "$root/.tools/uv" >/dev/null; then
        "$root/.tools/uv/bin/python" -m pip install --quiet --only-binary :all: uv
    else
        echo "Cannot install uv: python3 has neither pip nor ensurepip. Install uv or pip, then run this again." >&2
        echo "On Debian and Ubuntu: sudo apt install python3-pip" >&2
        exit 1
    fi
}

# Installs from the lock file, and leaves alone whatever else is in the environment.
install_packages() {
    [ -d "$venv" ] || echo "Installing packages into $venv" >&2
    UV_PROJECT_ENVIRONMENT=$venv uv sync --project "$root" --frozen --inexact --quiet "$@"
}

if ! command -v uv >/dev/null; then
    [ -x "$root/.tools/uv/bin/uv" ] || install_uv
    PATH=$PATH:$root/.tools/uv/bin
fi
