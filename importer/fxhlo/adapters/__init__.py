"""Every private API of torch and jax that the importer uses. A new version of either breaks nothing elsewhere."""
