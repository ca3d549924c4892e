# Each night: `make test-long`, divided among parallel jobs.
name: Nightly

on:
  schedule:
    - cron: '43 1 * * *'
  workflow_dispatch:

permissions:
  contents: read

jobs:
  long:
    name: Long tests, shard ${{ matrix.shard }}
    runs-on: ubuntu-latest
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        # Each test belongs to exactly one shard, chosen by a hash of its name, so no list of folders is needed.
        # The list only sets the number of jobs. Add an entry if the jobs come near their timeout.
        shard: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: '3.11'
      - name: Install FUSE and Slurm
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends fuse3 slurmctld slurmd iproute2
      - run: make install
      # Without root, the tests of Slurm, FUSE and full disks would skip themselves.
      - name: Run the long tests as root
        run: >
          sudo env "PATH=$PATH"
          make test-long TESTS=--shard=${{ strategy.job-index }}/${{ strategy.job-total }}
