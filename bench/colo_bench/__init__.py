"""The benchmarks and the chaos run. They are for developers, so the wheel leaves them out."""
