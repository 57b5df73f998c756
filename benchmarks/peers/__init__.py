"""The systems that `benchmarks.compare` runs. `apps/` runs in the peers' own environments."""
