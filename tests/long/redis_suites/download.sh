#!/usr/bin/env bash
# Downloads the two suites into a folder. Only the source packages hold them.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
mkdir -p "$2"/apt/{lists/partial,parts}
cd "$2"

# This apt has lists of its own: the sources of the repositories that offer redis-server here.
apt-cache madison redis-server |
  awk '$NF == "Packages" { sub("/", " ", $6); print "deb-src", $5, $6 }' | sort -u >apt/sources.list
apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/apt/sources.list" -o "Dir::Etc::SourceParts=$PWD/apt/parts"
  -o "Dir::State::Lists=$PWD/apt/lists" -o "Dir::Cache=$PWD/apt")
"${apt[@]}" update
"${apt[@]}" source --download-only redis

version=$("$python" -c 'import redis; print(redis.__version__)')
"$python" -m pip download --quiet --no-deps --no-binary redis "redis==$version"
