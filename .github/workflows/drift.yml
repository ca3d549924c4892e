name: Drift

on:
  schedule:
    - cron: '17 4 * * 1'
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest-ms-swift:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: '3.12'
      - run: make install
      - run: .venv/bin/pip install --upgrade ms-swift
      - run: .venv/bin/python -m scripts.drift >> "$GITHUB_STEP_SUMMARY"
