"""Language models that generate. Only the import of a model needs `transformers`; a loaded generator does not."""
