# Drafts a release for a tag. docs/installing.md says how to install its files.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    # Naming it turns pipefail on.
    shell: bash

jobs:
  version:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - name: Check that the tag is the version
        run: |
          version=$(python3 -c 'import tomllib; print(tomllib.load(open("pyproject.toml", "rb"))["project"]["version"])')
          if [[ $GITHUB_REF_NAME != "v$version" ]]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but pyproject.toml has $version."
            exit 1
          fi

  portable:
    needs: version
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "3.11"}
      - uses: actions/setup-node@v6
        with: {node-version: "22", package-manager-cache: false}
      - uses: actions/setup-java@v5
        with: {distribution: temurin, java-version: "17"}
      - uses: actions/setup-go@v6
        with: {go-version-file: client/go/go.mod, cache: false}
      - run: make dist ARGS="plain-wheel client-wheel npm maven go charts kustomize"
        env:
          GO_MODULE: ${{ vars.GO_MODULE }}
      - name: Pack the folders, since a release holds only files
        run: tar --directory dist --create --gzip --remove-files --file dist/repositories.tar.gz maven go
      - uses: actions/upload-artifact@v7
        with:
          name: portable
          path: |
            dist
            !dist/SHA256SUMS
          if-no-files-found: error

  compiled-wheel:
    needs: version
    strategy:
      matrix:
        # x86_64 and aarch64.
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.11", "3.12", "3.13", "3.14", "3.15"]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make dist ARGS=compiled-wheel
      - name: Install it, and run the demo
        run: |
          .venv/bin/pip install --constraint constraints.txt dist/*.whl
          .venv/bin/pannier --version | grep compiled
          .venv/bin/pannier demo
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.python }}-${{ matrix.runner }}
          path: dist/*.whl
          if-no-files-found: error

  image:
    needs: version
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - run: scripts/install_programs.sh image
      - run: make dist ARGS=image
      - name: Load it, and run the demo
        run: |
          docker load --input dist/*.tar
          docker run --rm "localhost/pannier:${GITHUB_REF_NAME#v}" demo
      - uses: actions/upload-artifact@v7
        with:
          name: image-${{ matrix.runner }}
          path: dist/*.tar
          if-no-files-found: error

  draft:
    needs: [portable, compiled-wheel, image]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with: {path: dist, merge-multiple: true}
      - name: Add the checksums, and draft the release
        working-directory: dist
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- * >../SHA256SUMS
          gh release create "$GITHUB_REF_NAME" ./* ../SHA256SUMS --draft --verify-tag \
            --title "Pannier ${GITHUB_REF_NAME#v}" --notes "CHANGELOG.md has the changes and the upgrade steps."
