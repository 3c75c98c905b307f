"""Speed, memory and label efficiency. Run `python -m benchmarks`; docs/benchmarks.md has the method."""
