"""Optimizers whose step is compiled: clipping and the update are one pass over each
rank's slices. All take `max_grad_norm`, beside the usual arguments."""

from dsx.optim.compressed import OneBitAdam, OneBitLamb, QAdam, ZeroOneAdam
from dsx.optim.muon import Muon
from dsx.optim.rules import SGD, Adam, AdamW, Lamb

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Lamb",
    "Muon",
    "OneBitAdam",
    "OneBitLamb",
    "QAdam",
    "ZeroOneAdam",
]
