"""Runs programs whose functions are spread over the ranks of a pipeline."""
