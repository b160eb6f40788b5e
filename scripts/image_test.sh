#!/usr/bin/env bash
# Builds a release's image with no engine and no registry, loads its archive, runs it on a read-only
# root, and calls Get, whose origin has a certificate from a private CA.
# Needs root, debootstrap, buildah and openssl. The base is kept in build/image for the next run.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$PWD/build/image
# Its Python, 3.13, checks certificates as the default base image's does.
release=trixie
base=$work/$release

fail() {
    echo "image test: $*" >&2
    exit 1
}

export CONTAINERS_STORAGE_CONF=$work/storage.conf BUILDAH_ISOLATION=chroot

make_base() {
    rm -rf "$base"
    # DEBIAN_MIRROR replaces debootstrap's own choice.
    debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates \
        $release "$base" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} >"$work/debootstrap.log" ||
        fail "debootstrap failed: see $work/debootstrap.log"
    rm -rf "$base"/var/cache/apt/archives/*.deb "$base"/var/lib/apt/lists/*
    # pip must trust what this machine trusts, to work behind a proxy or a mirror.
    cp /etc/ssl/certs/ca-certificates.crt "$base/etc/ssl/certs/"
    printf '[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n' >"$base/etc/pip.conf"
    touch "$base.done"
}

build() {
    local container
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$base" / >/dev/null
    buildah commit --quiet --rm "$container" pannier-base >/dev/null
    python3 scripts/build_dist.py --uncommitted --base-image localhost/pannier-base \
        --out "$work/dist" image >"$work/build.log" 2>&1 || fail "the build failed: see $work/build.log"
    buildah rmi --all >/dev/null
    buildah tag "$(buildah pull --quiet docker-archive:"$(echo "$work"/dist/*.tar)")" pannier
}

# One field of the built image's configuration, an item a line.
configured() {
    buildah inspect --type image --format "{{range .OCIv1.Config.$1}}{{println .}}{{end}}" pannier
}

# Becomes the command, with the image's variables, a read-only root and the shared volume.
enter() {
    local user=$1
    shift
    # shellcheck disable=SC2016
    exec unshare --mount sh -ec '
        mount --bind -o ro "$1" "$1"
        mount --bind "$2" "$1/run/pannier"
        mount --rbind /dev "$1/dev"
        mount --rbind /proc "$1/proc"
        shift 2
        exec "$@"' - "$root" "$work/volume" \
        chroot --userspec "$user" "$root" env -i "${variables[@]}" "$@"
}

# The application runs as some other user than the sidecar.
as_app() { (enter 12345:12345 "$@"); }

wait_for() {
    for _ in $(seq 300); do
        "$@" && return
        sleep 0.1
    done
    fail "gave up on: $*"$'\n'"$(cat "$work/sidecar.log")"
}

# Serves a greeting over HTTPS, and prints its port. The CA is as plain as openssl makes it.
serve_origin() {
    local new_key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes) ca=$work/volume/ca.pem
    mkdir "$work/origin"
    cd "$work/origin"
    printf 'HTTP/1.0 200 OK\r\nContent-Length: 5\r\n\r\nhello' >greeting
    openssl req -x509 "${new_key[@]}" -subj /CN=ca -keyout ca.key -out "$ca"
    chmod 644 "$ca"
    openssl req "${new_key[@]}" -subj /CN=origin -keyout key.pem |
        openssl x509 -req -CA "$ca" -CAkey ca.key -set_serial 1 -out cert.pem \
            -extfile <(echo subjectAltName=IP:127.0.0.1)
    exec openssl s_server -HTTP -accept 127.0.0.1:0 -cert cert.pem -key key.pem
}

check() {
    local user port tier
    root=$(buildah mount "$(buildah from --pull-never pannier)")
    # buildah's own folder for a root is closed to other users.
    chmod 755 "$root"
    user=$(buildah inspect --type image --format '{{.OCIv1.Config.User}}' pannier)
    mapfile -t variables < <(configured Env | grep .)
    mapfile -t command < <({ configured Entrypoint && configured Cmd; } | grep .)
    variables+=(PANNIER_ADDRESS=unix:///run/pannier/pannier.sock)
    install -d -m 777 "$work/volume"

    [[ $user =~ ^[1-9][0-9]*: ]] || fail "the user is '$user', not a number other than root's"
    as_app sh -c '! { command -v cc || command -v gcc; }' || fail "the image has a compiler"
    as_app sh -c '! touch /tmp/file 2>/dev/null' || fail "the root is not read-only"
    as_app python -c 'import asyncpg, opentelemetry.sdk' || fail "an extra is missing"

    serve_origin >"$work/origin.log" 2>&1 &
    origin=$!
    wait_for grep -q ^ACCEPT "$work/origin.log"
    port=$(sed -n 's/^ACCEPT .*://p' "$work/origin.log")
    enter "$user" PANNIER__LISTEN=unix:///run/pannier/pannier.sock PANNIER__OPS_LISTEN=127.0.0.1:0 \
        PANNIER__NAMESPACES__DEFAULT__ORIGIN__TYPE=http \
        "PANNIER__NAMESPACES__DEFAULT__ORIGIN__URL=https://127.0.0.1:$port/{key}" \
        PANNIER__NAMESPACES__DEFAULT__ORIGIN__TLS__CA_FILE=/run/pannier/ca.pem \
        "${command[@]}" 2>"$work/sidecar.log" &
    sidecar=$!
    wait_for grep -q '"serving"' "$work/sidecar.log"

    as_app python3 -m pannier_sidecar.probe /run/pannier/pannier.sock || fail "the probe fails"
    for tier in origin l1; do
        reply=$(as_app pannier get greeting --json)
        echo "$reply"
        [[ $reply == *'"hello"'* && ${reply,,} == *"\"$tier\""* ]] || fail "expected hello from $tier"
    done
    kill -TERM "$sidecar"
    wait "$sidecar" || fail "the sidecar exited with $? on SIGTERM"
    sidecar=
    echo "image test passed: $(du -sm "$root" | cut -f1) MiB," \
        "of which Pannier and its libraries are $(du -sm "$root/opt/pannier" | cut -f1) MiB"
}

clean_up() {
    for process in ${sidecar:-} ${origin:-}; do
        kill "$process" 2>/dev/null || true
    done
    wait
    rm -rf "$work"/{storage,run,volume,origin}
}

((EUID == 0)) || fail "needs root, for debootstrap and chroot"
for tool in debootstrap buildah openssl; do
    type -P $tool >/dev/null || fail "needs $tool: apt-get install $tool"
done
mkdir -p "$work"
printf '[storage]\ndriver = "vfs"\ngraphroot = "%s"\nrunroot = "%s"\n' "$work/storage" "$work/run" \
    >"$CONTAINERS_STORAGE_CONF"
clean_up
trap clean_up EXIT
[[ -e $base.done ]] || make_base
build
check
