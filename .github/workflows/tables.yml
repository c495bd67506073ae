name: tables

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tables:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      LWRDG_DATA_DIR: ${{ github.workspace }}/runs/datasets
    steps:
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
      - run: make lint
      - run: .venv/bin/lwrdg data fetch
      - run: make verify-tables verify-scores
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: tables
          path: runs/tables/results
      - run: make test
