"""The file from which one process repeats a fault: an op alone, and its operands."""

import os
import pickle
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from dsx.errors import Error
from dsx.native import devices
from dsx.native.compiler import compile_module
from dsx.options import Options

FORMAT = 1


class ReplayFile(NamedTuple):
    """It is saved as a dict, which `torch.load` opens."""

    message: str
    rank: int
    # The kind of device.
    device: str
    # The micro-batch, by the names of the model's arguments.
    batch: Mapping[str, Tensor]
    # Empty for an op that only the model's own Python can run.
    module: str
    operands: Sequence[Tensor]
    symbols: Sequence[int]
    seed: int
    format: int = FORMAT

    def write(self) -> str:
        """To a new file in the working directory, whose path is the result."""
        handle, path = tempfile.mkstemp(".pt", f"anomaly-rank{self.rank}-", os.getcwd())
        with os.fdopen(handle, "wb") as file:
            torch.save(self._asdict(), file)
        return path

    @staticmethod
    def read(path: Path) -> "ReplayFile":
        try:
            found = ReplayFile(**torch.load(path, "cpu", weights_only=True))
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
        except (pickle.UnpicklingError, RuntimeError, TypeError, EOFError, KeyError):
            raise Error(
                f"{path} is not a file that detect_anomaly=True has written, or it is "
                "damaged; pass the one that the error named"
            ) from None
        if found.format != FORMAT:
            raise Error(
                f"{path} has format {found.format}, and this dsx reads {FORMAT}; "
                "upgrade dsx, or open its tensors with torch.load"
            )
        return found

    def run(self, device: torch.device) -> list[Tensor]:
        """The op's results."""
        options = Options(target=devices.find_target(device)).to_json()
        function = compile_module(self.module, options, device).functions["forward"]
        shapes, symbols = function.shapes(tuple(self.symbols)), self.symbols
        bound = [
            self.operands[number].to(device).contiguous()
            if role == "INPUT"
            else torch.empty(shape, dtype=dtype, device=device)
            for (role, number, dtype, *_), shape in zip(
                function.bindings, shapes, strict=True
            )
        ]
        function.executable.run("forward", symbols, [*bound], [], self.seed, None)
        numbers = sorted(function.numbers("OUTPUT"))
        return [bound[function.positions["OUTPUT", number]] for number in numbers]
