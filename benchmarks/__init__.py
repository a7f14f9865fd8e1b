"""Measurements for scripts/benchmark. Each yields raw samples; analysis/benchmarks.py makes figures of them."""
