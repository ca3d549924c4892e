"""The benchmarks. `python -m scripts.bench --help` lists the parts, and docs/performance.md has their results.

Each part is the module of the same name, with a function `run(folder)` that measures and prints.
`__main__.py` is the command, and `measuring.py` has what the parts share. They need Linux and the test harness.
"""
