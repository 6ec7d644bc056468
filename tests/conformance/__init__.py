"""Compare fxhlo with eager PyTorch on PyTorch's own operator database. Run it with `python -m tests.conformance`."""
