#!/usr/bin/env bash
# Runs gofmt, go vet and staticcheck on every Go module. scripts/go/go.mod pins their versions.
set -euo pipefail
cd "$(dirname "$0")/.."

gofmt=$(go env -C scripts/go GOROOT)/bin/gofmt
staticcheck=$(go tool -C scripts/go -n staticcheck)

for module in client/go client/go/internal/driver benchmarks/go examples/go examples/plain-stubs \
  tests/clients/go_redis; do
  if "$gofmt" -l "$module" | grep .; then
    echo "Run gofmt -w on those files." >&2
    exit 1
  fi
  (cd "$module" && go vet ./... && "$staticcheck" ./...)
done
