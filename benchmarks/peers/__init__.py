"""The libraries that the benchmarks compare with. Each runs under its own interpreter."""
