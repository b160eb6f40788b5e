#!/usr/bin/env bash
# Tests on the newest servers and the newest Python, which it installs from conda-forge in build/versions.
# Usage: test_versions.sh [redis|valkey|python|django [PYTEST_ARGUMENT...]]. With no argument it runs them all.
set -euo pipefail
cd "$(dirname "$0")/.."

# The newest for which every dependency has a wheel. Where one has none, the install below fails.
NEWEST_PYTHON=${NEWEST_PYTHON:-3.15}
PROGRAMS=$PWD/build/versions

if ! command -v micromamba >/dev/null; then
  echo "This needs micromamba on the PATH, to install Redis 8, Valkey and Python from conda-forge." >&2
  exit 1
fi

# install FOLDER PROGRAM PACKAGE...
install() {
  [[ -x $PROGRAMS/$1/bin/$2 ]] ||
    micromamba create --quiet --yes --prefix "$PROGRAMS/$1" --override-channels --channel conda-forge "${@:3}"
}

# test_server NAME PACKAGE [PYTEST_ARGUMENT...]
test_server() {
  install "$1" "$1-server" "$2"
  export PANNIER_TEST_REDIS=$PROGRAMS/$1/bin/$1-server
  "$PANNIER_TEST_REDIS" --version
  python -m pytest tests/topologies "${@:3}"
  python -m tests.chaos --operations 20000 --faults 6
  unset PANNIER_TEST_REDIS
}

test_python() {
  local bin=$PROGRAMS/python$NEWEST_PYTHON/bin
  install "python$NEWEST_PYTHON" python "python=$NEWEST_PYTHON" pip
  "$bin/python" --version
  "$bin/python" -m pip install --quiet --constraint constraints.txt --only-binary :all: --editable '.[otel,postgres]'
  echo "Leaving out uWSGI and its tests: it links to libpython, which conda-forge's Python lacks."
  "$bin/python" - >"$bin/../tools.txt" <<'PYTHON'
import tomllib
extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]
print(*(name for name in extras["dev"] if not name.startswith(("pannier", "uwsgi"))), sep="\n")
PYTHON
  "$bin/python" -m pip install --quiet --constraint constraints.txt --editable '.[compile,plot]' --requirement "$bin/../tools.txt"
  PATH=$bin:$PATH python -m pytest -k 'not uwsgi' "$@"
}

# test_django VERSION PYTHON [PYTEST_ARGUMENT...]
test_django() {
  local bin=$PROGRAMS/django$1/bin
  install "django$1" python "python=$2" pip
  "$bin/python" -m pip install --quiet --constraint <(grep -iv '^django' constraints.txt) --editable '.[otel,postgres]' \
    "django==$1.*" gunicorn 'psycopg[binary]' redis sqlalchemy prometheus-client pytest pytest-asyncio pytest-timeout pytest-xdist
  "$bin/python" -m django --version
  PATH=$bin:$PATH python -m pytest tests/adapters/django_cache tests/adapters/transactions/test_django*.py "${@:3}"
}

case ${1:-all} in
  redis) test_server redis 'redis-server=8' "${@:2}" ;;
  valkey) test_server valkey valkey-server "${@:2}" ;;
  python) test_python "${@:2}" ;;
  django)
    test_django 4.2 3.11 "${@:2}"
    test_django 6 3.13 "${@:2}"
    ;;
  all) for part in redis valkey python django; do scripts/test_versions.sh $part; done ;;
  *)
    echo "usage: $0 [redis|valkey|python|django [PYTEST_ARGUMENT...]]" >&2
    exit 2
    ;;
esac
