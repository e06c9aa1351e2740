# Pushing the tag vVERSION publishes a release. A run started by hand builds the same files and publishes nothing.
name: release

on:
  push:
    tags: ["v[0-9]*"]
  workflow_dispatch:

permissions:
  contents: read

concurrency: release-${{ github.ref }}

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  test:
    uses: ./.github/workflows/test.yml

  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Build the static binary
        run: |
          binary=$(scripts/build-static)
          echo "STATIC_PULLGATE=$binary" >>"$GITHUB_ENV"
      - name: Check the tag against the version
        if: github.event_name == 'push'
        run: diff <("$STATIC_PULLGATE" --version) <(echo "pullgate ${GITHUB_REF_NAME#v}")
      - run: SOURCE_DATE_EPOCH=$(git log -1 --format=%ct) scripts/release archive dist
      - run: scripts/release image dist
      - name: Start the image
        run: |
          docker run --detach --publish 127.0.0.1:5000:5000 "$("$STATIC_PULLGATE" --version | tr ' ' :)"
          curl --fail --retry 10 --retry-all-errors http://127.0.0.1:5000/v2/
      - uses: actions/upload-artifact@v6
        with:
          name: dist-${{ runner.arch }}
          path: dist
          if-no-files-found: error

  publish:
    if: github.event_name == 'push'
    needs: [test, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - name: Log in
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
      - run: scripts/release publish dist "ghcr.io/$GITHUB_REPOSITORY_OWNER"
      - name: Create the release
        run: |
          flags=(--verify-tag --generate-notes)
          [[ $GITHUB_REF_NAME != *-* ]] || flags+=(--prerelease)
          gh release create "$GITHUB_REF_NAME" "${flags[@]}" dist/*
