"""Speed and memory, beside the peers. `python -m benchmarks.speed` runs all of it."""
