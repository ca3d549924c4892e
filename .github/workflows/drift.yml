# Each week: install the newest releases of everything, and see which patches no longer match or can retire.
name: Drift

on:
  schedule:
    - cron: '17 4 * * 1'
  workflow_dispatch:

permissions:
  contents: read

jobs:
  fresh-install:
    name: Nothing pinned, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: ['3.10', '3.12']
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip clones this checkout
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install from a git URL into an empty environment
        run: |
          python -m venv .venv
          .venv/bin/pip install "swift-guard @ git+file://$PWD" pytest
      - name: Train, save and resume, and compare with transformers
        run: .venv/bin/python -m pytest -m stack -o pythonpath=. tests/stacks
      - name: List the patches that have drifted or can retire
        if: ${{ !cancelled() }}
        run: |
          .venv/bin/pip install -e '.[vision]' pytest-xdist hypothesis
          .venv/bin/python -m scripts.install_fixtures
          .venv/bin/python -m scripts.drift >> "$GITHUB_STEP_SUMMARY"
