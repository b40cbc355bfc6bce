#!/bin/sh
# Installs the last commit from a wheel and from its git URL, each into a new environment outside
# the checkout, and runs the quick benchmark and a blur there. It takes a few minutes.
set -eu
python=${1:-python3}
repository=$(pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$python" -m pip wheel --quiet --no-deps "git+file://$repository"
for url in "file://$(echo "$work"/*.whl)" "git+file://localhost$repository"; do
    "$python" -m venv --clear env
    env/bin/pip install --quiet --no-compile "convolt[cli,cpu] @ $url"
    env/bin/convolt bench --quick
    env/bin/python -c 'import numpy; numpy.save("sharp.npy", numpy.eye(9, dtype="float32"))'
    env/bin/convolt blur sharp.npy --sigma 1 -o blurred
    rm blurred/sharp.npy
done
