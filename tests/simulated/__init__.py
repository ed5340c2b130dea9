"""A simulated CUDA device, and the tests that run on it. `test_simulated_gpu.py` starts them in their own process."""
