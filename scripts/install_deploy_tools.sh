#!/usr/bin/env bash
# Puts helm, kustomize, prometheus and promtool into build/tools/bin, unless they are there or on PATH.
# Debian's packages are unpacked, not installed, so that no Prometheus service is started.
# With the argument `helm`, it installs only that.
set -euo pipefail
cd "$(dirname "$0")/.."

HELM_VERSION=4.2.0
KUSTOMIZE_VERSION=5.8.1
tools=$PWD/build/tools
PATH=$tools/bin:$PATH

has() { command -v "$1" >/dev/null; }

fail() {
    echo "$*" >&2
    exit 1
}

# unpack PACKAGE PROGRAM...
unpack() (
    package=$1
    shift
    has apt-get || fail "Install $* with your package manager, then run this again."
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    chmod 777 "$scratch" # apt downloads as a user of its own.
    cd "$scratch"
    if ! apt-get download -qq "$package" 2>/dev/null; then
        ((EUID == 0)) || fail "Cannot download $package. Run 'sudo apt-get update', then this again."
        apt-get update -qq
        apt-get download -qq "$package"
    fi
    dpkg-deb --extract ./*.deb .
    for program; do
        install -D "usr/bin/$program" "$tools/bin/$program"
    done
)

# from_conda PROGRAM PACKAGE OLDEST_VERSION
from_conda() {
    local program=$1
    has micromamba && [[ $(uname -s) == Linux ]] ||
        fail "Install $program $3 or later with your package manager, such as" \
            "'brew install $program', then run this again."
    rm -rf "${tools:?}/$program"
    micromamba create --quiet --yes --prefix "$tools/$program" --platform linux-64 \
        --channel conda-forge "$2"
    # The linux-64 build is static, so on Arm it needs nothing but the emulator.
    local emulator=
    if [[ $(uname -m) != x86_64 ]]; then
        emulator=qemu-x86_64-static
        has $emulator || unpack qemu-user-static $emulator
        emulator=$(command -v $emulator)
    fi
    mkdir -p "$tools/bin"
    printf '#!/usr/bin/env bash\nexec %s %q "$@"\n' "${emulator:+$(printf %q "$emulator")}" \
        "$tools/$program/bin/$program" >"$tools/bin/$program"
    chmod +x "$tools/bin/$program"
}

has helm || from_conda helm "kubernetes-helm=$HELM_VERSION" 3.14
[[ ${1:-} != helm ]] || exit 0
has kustomize || from_conda kustomize "kustomize=$KUSTOMIZE_VERSION" 5.4
has prometheus && has promtool || unpack prometheus prometheus promtool
