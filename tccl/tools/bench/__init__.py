"""One folder for each benchmark, with its `plan`, its `measure` on a rank, and its `results`."""
