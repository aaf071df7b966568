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
  windows-wheel:
    runs-on: ubuntu-24.04
    container: debian:12  # for its Wine
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - run: ci/windows
      - uses: actions/upload-artifact@v4
        with:
          name: windows
          path: dist/*.whl
  windows:
    needs: windows-wheel
    runs-on: windows-2025
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v4
        with:
          name: windows
          path: dist
      - run: python -m pip install (Get-Item dist/*.whl) pytest
      - name: Limit paths to 260 characters, as users' machines do
        run: Set-ItemProperty HKLM:/SYSTEM/CurrentControlSet/Control/FileSystem LongPathsEnabled 0
      - run: python -m pytest -k "not vulkan" (Get-Content windows/suite.txt)  # the runner has no Vulkan driver
        working-directory: tests
  draft:
    if: github.ref_type == 'tag'
    needs: [wheel, cuda, windows]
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
