# Sourced by the other scripts, which run from anywhere and keep their packages in .venv.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# install EXTRAS [REQUIREMENT ...]: does nothing if that was done for this pyproject.toml already.
install() {
    local target=$root${1:+[$1]} stamp
    shift
    stamp=$venv/installed-$({ echo "$target $*"; cat "$root/pyproject.toml"; } | cksum | cut -d' ' -f1)
    [ -e "$stamp" ] && return
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    echo "Installing gputensor into $venv" >&2
    "$venv/bin/pip" install --quiet --editable "$target" "$@"
    touch "$stamp"
}

# The tests run on the Triton and CuPy that resolve beside PyPI's torch 2.13.
install_for_tests() {
    install test,hub,mpi,cuda12 triton==3.7.1 cupy-cuda12x==14.2.0
}
