# Shared by `run` and `test`: a virtual environment in the checkout, so the system's Python is never changed.

root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv

pip_install() {
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@" </dev/null >&2
}

create_environment() {
    "$venv/bin/python" -m pip --version >/dev/null 2>&1 && return
    python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.version_info >= (3, 10) or sys.exit("specd needs Python 3.10 or later. Name one in PYTHON.")'
    "$python" -m venv --clear --without-pip "$venv"
    # The newest pip resolves the dependencies twice as fast as the one in ensurepip. Debian and Ubuntu ship Python
    # without ensurepip, and sometimes without pip.
    "$python" -m pip --python "$venv/bin/python" install --quiet --retries 1 pip </dev/null >/dev/null 2>&1 ||
        "$venv/bin/python" -m ensurepip >/dev/null 2>&1 ||
        "$venv/bin/python" "$root/scripts/fetch_pip.py" >&2
}

# A stamp file records that a component was installed for this checkout path and this pyproject.toml.
fingerprint="$root $(cksum <"$root/pyproject.toml")"
is_installed() { [ "$(cat "$venv/installed-$1" 2>/dev/null)" = "$fingerprint" ] && [ -x "$venv/bin/python" ]; }
mark_installed() { printf '%s\n' "$fingerprint" >"$venv/installed-$1"; }
