"""The text and the model that finetune.py trains."""

import os
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers


class ByteTokenizer:
    """One token for each byte, for a model that has no tokenizer to download."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    try:
        data = path.read_bytes()
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    # Windows tools write UTF-16, or UTF-8 with a byte-order mark.
    wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8.")


def load_model(name: str, may_fall_back: bool) -> tuple[Any, Any, float]:
    """The model, its tokenizer and a learning rate that suits it."""
    hf: Any = transformers
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    try:
        model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, hf.AutoTokenizer.from_pretrained(name), 1e-4
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
    if not may_fall_back:
        sys.exit(f"Cannot load the model {name}: {reason}")
    if os.environ.get("RANK", "0") == "0":
        print(f"No model hub in reach ({reason})")
        print("Training a small model from scratch instead.")
    config = hf.GPT2Config(
        vocab_size=256, n_embd=128, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
    )
    return hf.GPT2LMHeadModel(config), ByteTokenizer(), 2e-3
