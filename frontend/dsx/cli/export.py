"""`dsx export`: a Hugging Face model's `model.mlir`, from its configuration alone."""

import argparse
import inspect
from pathlib import Path
from typing import Any

import torch

from dsx.errors import Error
from dsx.exporting import export

# Both become symbols. They differ, so that they become two.
_ROWS, _LENGTH = 2, 7
# The tasks whose labels are one token for each token.
_TOKEN_TASKS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForTokenClassification")


def declare(commands: Any) -> None:
    summary = "write a Hugging Face model's training step as the input of dsx-opt"
    parser = commands.add_parser("export", help=summary, description=summary)
    parser.add_argument(
        "model", help="a name, a folder or a config.json; no weights are read"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("model.mlir"),
        help="default: model.mlir",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    model = _build(arguments.model)
    export(model, _make_batch(model), arguments.output)
    count = sum(parameter.numel() for parameter in model.parameters())
    print(f"Wrote {arguments.output}: {type(model).__name__}, {count:,} parameters")


def _build(source: str) -> Any:
    """In fp32 and training mode, on the meta device."""
    try:
        import transformers
    except ImportError:
        raise Error("dsx export needs transformers; pip install transformers") from None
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


def _make_batch(model: Any) -> dict[str, torch.Tensor]:
    """Unpadded, and with labels where their shape follows from the task."""

    def integers(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int64, device="meta")

    name, config = type(model).__name__, model.config
    side = getattr(config, "image_size", 224)
    if model.main_input_name == "input_ids":
        batch = {"input_ids": integers(_ROWS, _LENGTH)}
    elif model.main_input_name == "pixel_values" and not config.is_encoder_decoder:
        sides = side if isinstance(side, list | tuple) else (side, side)
        shape = (_ROWS, getattr(config, "num_channels", 3), *sides)
        batch = {"pixel_values": torch.zeros(shape, device="meta")}
    else:
        raise Error(
            f"dsx export knows batches of tokens and of images, and {name} takes "
            "others; build the model in Python, and give dsx.export a batch"
        )

    takes_labels = "labels" in inspect.signature(model.forward).parameters
    if takes_labels and name.endswith(_TOKEN_TASKS):
        batch["labels"] = integers(_ROWS, _LENGTH)
    elif (
        takes_labels
        and name.endswith("Classification")
        and config.problem_type != "multi_label_classification"
    ):
        batch["labels"] = (
            integers(_ROWS) if config.num_labels > 1 else integers(_ROWS).float()
        )
    elif takes_labels and name.endswith("ForConditionalGeneration"):
        batch["labels"] = integers(_ROWS, _LENGTH + 2 * config.is_encoder_decoder)
    elif config.is_encoder_decoder:
        batch["decoder_input_ids"] = integers(_ROWS, _LENGTH + 2)
    return batch
