"""The losses that torch does not decompose as eager computes them."""
