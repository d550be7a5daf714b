"""Which gradients a backward reaches, given the branches that eager modules took.

Each cotangent, and each result of a `dsx.eager_grad`, is a source and has a bit. A
gradient is reached unless all the sources that flow into it are dry.
"""

from __future__ import annotations

from collections.abc import Collection

from dsx.capture import ir


class Reach:
    def __init__(self, module: ir.Module) -> None:
        self._cotangents: dict[int, int] = {}
        self._gradients: dict[str, int] = {}
        # By the index of an eager op: the sources of each of its cotangents, and
        # the bit of each of its results.
        self.arriving: dict[int, list[int]] = {}
        self.leaving: dict[int, list[int]] = {}
        sources: dict[ir.Value, int] = {}
        count = 0
        for op in module.get_step().ops:
            flowing = [sources.get(operand, 0) for operand in op.operands]
            merged = 0
            for bits in flowing[: 1 if op.name == "reached" else None]:
                merged |= bits
            results = [merged] * len(op.results)
            if op.name in ("cotangent", "eager_grad"):
                results = [1 << (count + i) for i in range(len(results))]
                count += len(results)
            if op.name == "cotangent":
                self._cotangents[op.attributes["index"]] = results[0]
            elif op.name == "eager_grad":
                index = op.attributes["index"]
                self.arriving[index] = flowing[1 + op.attributes["weights"] :]
                self.leaving[index] = results
            elif op.name == "gradient" and op.target is not None:
                self._gradients[op.target] = merged
            sources.update(zip(op.results, results, strict=True))

    def find_dry(self, arrived: Collection[int]) -> int:
        """The bits of the other outputs' cotangents."""
        return sum(bit for i, bit in self._cotangents.items() if i not in arrived)

    def list_unreached(self, dry: int) -> set[str]:
        return {n for n, bits in self._gradients.items() if bits and not bits & ~dry}
