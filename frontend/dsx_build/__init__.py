"""Finds and builds the runtime, the one module that depends on PyTorch's release.

It stands outside `dsx`, which cannot be imported without that module.
"""
