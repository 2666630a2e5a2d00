"""Speed and memory, as ratios to baselines in one run: `python -m benchmarks.speed`."""
