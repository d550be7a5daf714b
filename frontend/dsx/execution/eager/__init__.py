"""Runs the modules that capture left to eager PyTorch. See docs/graph-breaks.md."""
