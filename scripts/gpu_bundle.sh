#!/usr/bin/env bash
# Bring swift-guard to a GPU machine that has PyTorch and no network. The Makefile calls this: see docs/verification.md.
#   pack [small]   On a machine with a network: fill .whl with wheels for $PYTHON.
#   install        On the GPU machine: create the environment $BUNDLE_VENV from those wheels.
#                  The new environment borrows PyTorch from $PYTHON, and does not change that installation.
set -euo pipefail
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python3}
BUNDLE_VENV=${BUNDLE_VENV:-.venv-bundle}

# Print every library that the tests and the benchmarks need, except torch and the libraries that come with its build.
full_list() {
    printf '%s\n' pip setuptools pytest pytest-xdist hypothesis qwen_vl_utils torchvision |
        .venv/bin/uv pip compile --quiet --python "$PYTHON" --no-header --no-annotate \
            requirements/runtime.txt requirements/tested.txt - |
        grep -Ev '^(torch|torchvision|triton|nvidia-.*|cuda-.*)=='
}

pack() {
    rm -rf .whl
    mkdir .whl
    if [ "${1:-}" = small ]; then
        cp requirements/gpu-bundle-small.txt .whl/list.txt
    else
        full_list > .whl/list.txt
    fi
    "$PYTHON" -m pip wheel --quiet --no-deps --wheel-dir .whl -r .whl/list.txt
    python_version > .whl/python.txt
    du -sh .whl
}

python_version() {
    "$PYTHON" -c 'import platform; print(*platform.python_version_tuple()[:2], sep=".")'
}

install() {
    if [ "$(cat .whl/python.txt)" != "$(python_version)" ]; then
        echo "The bundle in .whl is for Python $(cat .whl/python.txt), and $PYTHON is $(python_version)." \
            "Run 'make gpu-bundle PYTHON=python$(python_version)' where there is a network." >&2
        exit 1
    fi
    # A virtual environment is needed, because Python would not run swift_guard.pth from a `pip --target` folder.
    "$PYTHON" -m venv --clear --without-pip "$BUNDLE_VENV"
    # machine.pth makes the machine's own packages, such as torch, importable in the new environment.
    "$PYTHON" -c 'import site; print("import site; list(map(site.addsitedir, %r))" % site.getsitepackages())' \
        > "$(echo "$BUNDLE_VENV"/lib/python*/site-packages)/machine.pth"
    local offline=(install --quiet --no-index --no-deps --ignore-installed --no-compile)
    # The new environment has no pip yet, so the first command runs pip from its wheel.
    "$BUNDLE_VENV/bin/python" "$(echo .whl/pip-*.whl)/pip" "${offline[@]}" .whl/*.whl
    "$BUNDLE_VENV/bin/python" -m pip "${offline[@]}" --no-build-isolation --editable .
    touch "$BUNDLE_VENV/.installed"
}

case ${1:-} in
pack | install) "$@" ;;
*) echo "Usage: $0 pack [small] | install" >&2 && exit 2 ;;
esac
