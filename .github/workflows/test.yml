name: test
on: [push, pull_request]
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ccache
            ~/.cache/pymoe
          key: build-${{ github.sha }}  # a key that hits is never saved again
          restore-keys: build-
      - run: ci/test
