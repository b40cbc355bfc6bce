"""The `convolt` command: benchmarks, checks, tuning and blurring files."""
