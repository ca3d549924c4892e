name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: megatron-core ${{ matrix.megatron }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include: # requirements/tested.txt chooses the megatron-core release by the version of Python
          - {python: '3.11', megatron: '0.16'}
          - {python: '3.12', megatron: '0.19'}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run

  stack:
    name: ${{ matrix.stack }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        stack: [ms-swift-4.0, ms-swift-4.3, ms-swift-4.5, reported-crash, newest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.12
      - run: make test-stacks STACKS=${{ matrix.stack }}
