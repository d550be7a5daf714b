"""The files of a transformers model often have other names than its modules, and
experts one by one. The library's own tables say how they correspond."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from dsx.errors import Error
from dsx.native.devices import CPU
from dsx.state import boxes
from dsx.state.lazy import Contents, LazyTensor


class _Conversion:
    """Makes one or more of the model's tensors from several in the files."""

    def __init__(self, converter: Any, name: str, model: Any) -> None:
        self._converter, self._name, self._model = converter, name, model
        # The key in the files, the converter's pattern for it, and the tensor.
        self.inputs: list[tuple[str, str, LazyTensor]] = []

    def _run(self, read: Callable[[LazyTensor], torch.Tensor]) -> dict[str, Any]:
        converter = copy.deepcopy(self._converter)
        for key, pattern, tensor in self.inputs:
            converter.add_tensor(self._name, key, pattern, read(tensor))
        try:
            results = converter.convert(self._name, self._model, self._model.config)
        except (RuntimeError, ValueError, LookupError) as error:
            raise Error(
                f"weights: cannot make `{self._name}` from `{self.inputs[0][0]}` and "
                f"the tensors beside it: {error}"
            ) from error
        return {k: v[0] if isinstance(v, list) else v for k, v in results.items()}

    def _fill(self, name: str, own: Sequence[boxes.Box]) -> None:
        boxes.copy_from(self._run(LazyTensor.read)[name], own)

    def list_results(self) -> dict[str, LazyTensor]:
        blanks = self._run(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"))
        return {
            name: LazyTensor(
                Contents(functools.partial(self._fill, name)), t.shape, t.dtype, CPU
            )
            for name, t in blanks.items()
        }


def rename(
    tensors: Mapping[str, LazyTensor], model: Any, own: dict[str, torch.Tensor]
) -> dict[str, LazyTensor]:
    """`tensors` under the names of `own`, the model's, where they have one."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    table = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in table if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in table if isinstance(each, loading.WeightConverter)]
    by_pattern = {key: each for each in converters for key in each.source_patterns}
    prefix = model.base_model_prefix
    renamed, conversions = {}, {}
    for key in sorted(tensors, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, prefix, own
        )
        if name not in own:
            name, pattern = loading.rename_source_key(key, [], [], prefix, own)
        if pattern is None:
            renamed[name] = tensors[key]
            continue
        if name not in conversions:
            conversions[name] = _Conversion(by_pattern[pattern], name, model)
        conversions[name].inputs.append((key, pattern, tensors[key]))
    for conversion in conversions.values():
        renamed |= conversion.list_results()
    return renamed
