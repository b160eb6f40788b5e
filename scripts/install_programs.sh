#!/usr/bin/env bash
# Installs the programs that one job needs and this machine lacks: venv, dev, node, go, java, helm, test, redis-suites, bench or image.
set -euo pipefail
cd "$(dirname "$0")/.."

missing=()

# need CHECK PACKAGE...: CHECK is a program on the PATH, or a path that may hold a wildcard.
need() {
  local check=$1
  shift
  command -v "$check" >/dev/null || compgen -G "$check" >/dev/null || missing+=("$@")
}

case ${1:-} in
  venv)
    missing+=(python3-venv)
    ;;
  dev)
    # The daemon and uWSGI are compiled, against the headers and the library of the venv's Python.
    need cc gcc
    need /usr/include/stdio.h libc6-dev
    python=${2:-python3}
    headers=$("$python" -c 'import sysconfig; print(sysconfig.get_config_var("INCLUDEPY"))')
    need "$headers/Python.h" "python$("$python" -c 'import sys; print(*sys.version_info[:2], sep=".")')-dev"
    ;;
  node)
    need node nodejs
    need npm npm
    ;;
  go)
    need go golang-go
    ;;
  java)
    need javac default-jdk-headless
    need mvn maven
    ;;
  helm)
    exec scripts/install_deploy_tools.sh helm
    ;;
  test)
    need redis-server redis-server
    need openssl openssl
    need curl curl
    need '/usr/lib/postgresql/*/bin/postgres' postgresql
    need psql postgresql-client
    need /usr/sbin/pgbouncer pgbouncer
    need go golang-go
    ;;
  redis-suites)
    need redis-server redis-server
    need tclsh8.6 tcl8.6
    need ip iproute2
    ;;
  bench)
    need redis-server redis-server
    need redis-benchmark redis-tools
    need /usr/sbin/nutcracker nutcracker
    need '/usr/lib/postgresql/*/bin/postgres' postgresql
    need go golang-go
    ;;
  image)
    need /usr/sbin/debootstrap debootstrap
    need buildah buildah
    ;;
  *)
    echo "usage: $0 venv|dev|node|go|java|helm|test|redis-suites|bench|image" >&2
    exit 2
    ;;
esac

if ((${#missing[@]})); then
  if ! command -v apt-get >/dev/null; then
    echo "Install your system's equivalents of these Debian packages: ${missing[*]}" >&2
    exit 1
  fi
  as_root=()
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
fi

# From 1.21 on, Go fetches the toolchain that a go.mod asks for. An older one knows no GOTOOLCHAIN.
if [[ $1 =~ ^(go|bench)$ && -z $(go env GOTOOLCHAIN) ]]; then
  echo "The Go modules need Go 1.21 or later on the PATH, and this is $(go env GOVERSION)." >&2
  echo "On Debian 12: apt-get install -t bookworm-backports golang-go" >&2
  exit 1
fi

if [[ $1 == test ]]; then
  scripts/install_deploy_tools.sh
fi
