"""Accelerate on compiled models. It needs accelerate."""
