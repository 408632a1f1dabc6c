name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    strategy:
      fail-fast: false
      matrix:
        stage: [checks, vllm, "80", "90"]
    runs-on: ubuntu-22.04
    timeout-minutes: 45
    env:
      CCACHE_DIR: ${{ github.workspace }}/build/ccache
      # The compiler is installed anew for each run, so its date says nothing.
      CCACHE_COMPILERCHECK: content
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --yes ccache
      - uses: actions/cache@v4
        with:
          path: build/ccache
          key: ccache-${{ matrix.stage }}-${{ github.sha }}
          restore-keys: ccache-${{ matrix.stage }}-
      - name: Install NVIDIA's compiler packages
        if: matrix.stage == '80' || matrix.stage == '90'
        run: |
          make .venv/ready
          PYTHONPATH=cpp .venv/bin/python -c 'from build_backend import COMPILER; print(*COMPILER)' |
            xargs .venv/bin/pip install
      - run: .ci/run ${{ matrix.stage }}
      - uses: actions/upload-artifact@v4
        if: matrix.stage == '80' || matrix.stage == '90'
        with:
          name: atomattn-sm${{ matrix.stage }}
          path: dist/sm${{ matrix.stage }}
          if-no-files-found: error
