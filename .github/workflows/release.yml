name: release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - run: pipx run --spec 'cibuildwheel==4.*' cibuildwheel --config-file ci/cibuildwheel.toml --output-dir dist
      - run: ci/test-wheel dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist/*.whl
  cuda:
    runs-on: ubuntu-22.04  # for its glibc, 2.35
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
      - run: ci/cuda  # for the RTX 20 to 50 series
      - uses: actions/upload-artifact@v4
        with:
          name: cuda
          path: dist/*.whl
  draft:
    if: github.ref_type == 'tag'
    needs: [wheel, cuda]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" ./*.whl --repo "$GITHUB_REPOSITORY" --draft --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
