"""Ops whose positions or sizes come from data."""
