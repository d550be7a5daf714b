"""Optimizers whose step is compiled: clipping and the update are one pass over each
rank's slices. They take PyTorch's arguments, and `max_grad_norm`."""

from dsx.optim.rules import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW"]
