"""Our own tracer: runs a model on fake tensors, with eager's autograd, and follows its control flow on data.

It captures what `torch.export` cannot, and every training step. `trace.py` is the way in.
"""
