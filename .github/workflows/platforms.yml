name: platforms

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  quick-tests:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      LWRDG_DATA_DIR: ${{ github.workspace }}/runs/datasets
    steps:
      # The tests compare files byte for byte.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: requirements.lock
      - uses: actions/cache@v4
        with:
          path: runs/datasets
          key: datasets-${{ hashFiles('data/catalogue.csv') }}
      - run: python -m pip install --constraint requirements.lock --editable . --group dev
      - run: lwrdg run --config demo.yaml
      - run: lwrdg data fetch
      - run: pytest -n auto
