"""What the benchmarks share: launching, timing, saving and showing."""
