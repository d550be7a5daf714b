"""Builds a Hugging Face model from its configuration alone, and a batch for it."""

import inspect
import warnings
from typing import Any

import torch

from dsx.errors import Error

# The tasks whose labels are one token for each token.
_TOKEN_TASKS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForTokenClassification")


def build_model(source: str) -> Any:
    """In fp32 and training mode, on the meta device."""
    try:
        import transformers
    except ImportError:
        raise Error("that needs transformers; pip install transformers") from None
    try:
        config = transformers.AutoConfig.from_pretrained(
            source, trust_remote_code=False
        )
    # Its errors are of many kinds, some of them from the hub's own library.
    except Exception as error:
        raise Error(
            f"cannot read the configuration of {source}, which must be a model's name, "
            f"a folder or a config.json: {error}"
        ) from None
    config.dtype, config.use_cache = torch.float32, False
    name = next(iter(config.architectures or []), None)
    if name and not hasattr(transformers, name):
        raise Error(
            f"transformers has no {name}; build the model in Python, and call "
            "dsx.export"
        )
    try:
        with torch.device("meta"):
            if name:
                return getattr(transformers, name)(config).train()
            return transformers.AutoModelForCausalLM.from_config(config).train()
    except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise Error(
            f"cannot build {name or 'a causal language model'} from {source}: {reason} "
            "Check the configuration, and its `architectures`"
        ) from None


def add_adapters(model: Any, rank: int) -> None:
    """LoRA's, on all linear layers but the output's. All else is frozen."""
    try:
        import peft
    except ImportError:
        raise Error("--lora needs peft; pip install peft") from None
    config = peft.LoraConfig(r=rank, target_modules="all-linear")
    try:
        with torch.device(model.device), warnings.catch_warnings(action="ignore"):
            peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        raise Error(f"cannot add adapters to {type(model).__name__}: {error}") from None


def make_batch(model: Any, length: int = 7) -> dict[str, torch.Tensor]:
    """Unpadded, and with labels where their shape follows from the task."""

    def integers(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int64, device="meta")

    # Both become symbols. They differ, so that they become two.
    rows = 2 if length != 2 else 3
    name, config = type(model).__name__, model.config
    side = getattr(config, "image_size", 224)
    if model.main_input_name == "input_ids":
        batch = {"input_ids": integers(rows, length)}
    elif model.main_input_name == "pixel_values" and not config.is_encoder_decoder:
        sides = side if isinstance(side, list | tuple) else (side, side)
        shape = (rows, getattr(config, "num_channels", 3), *sides)
        batch = {"pixel_values": torch.zeros(shape, device="meta")}
    else:
        raise Error(
            f"dsx knows batches of tokens and of images, and {name} takes "
            "others; build the model in Python, and give dsx.export a batch"
        )

    takes_labels = "labels" in inspect.signature(model.forward).parameters
    if takes_labels and name.endswith(_TOKEN_TASKS):
        batch["labels"] = integers(rows, length)
    elif (
        takes_labels
        and name.endswith("Classification")
        and config.problem_type != "multi_label_classification"
    ):
        batch["labels"] = (
            integers(rows) if config.num_labels > 1 else integers(rows).float()
        )
    elif takes_labels and name.endswith("ForConditionalGeneration"):
        batch["labels"] = integers(rows, length + 2 * config.is_encoder_decoder)
    elif config.is_encoder_decoder:
        batch["decoder_input_ids"] = integers(rows, length + 2)
    return batch
