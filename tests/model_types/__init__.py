"""The sweep of `transformers`' model types."""
