"""The coverage page, written from the results of a sweep."""
