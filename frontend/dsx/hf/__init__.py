"""Hugging Face's Trainer on a compiled model. It needs transformers and accelerate."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dsx.hf.arguments import TrainingArguments
    from dsx.hf.trainer import Trainer

__all__ = ["Trainer", "TrainingArguments"]


def __getattr__(name: str) -> Any:
    # `dsx run` needs the arguments while transformers is yet to import its Trainer.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "trainer" if name == "Trainer" else "arguments"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
