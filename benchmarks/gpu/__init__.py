"""The checks that need a CUDA device, which scripts/gpu_check.py runs."""
