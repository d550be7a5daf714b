"""Hugging Face's Trainer on a compiled model. It needs transformers and accelerate."""

from dsx.hf.arguments import TrainingArguments
from dsx.hf.trainer import Trainer

__all__ = ["Trainer", "TrainingArguments"]
