"""The benchmarks and GPU checks that scripts/bench.py and scripts/gpu_check.py run."""
