"""Gives values to a model that was built on the meta device, a piece at a time."""
