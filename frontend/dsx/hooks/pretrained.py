"""transformers' models at ZeRO-3: `from_pretrained` reads no weight, and `from_config`
draws none. Each rank does so for its own pieces, at the first compiled call."""

import contextlib
import copy
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from dsx.capture.monkeypatch import assigned
from dsx.compat import may_map_files
from dsx.distributed.hashing import digest
from dsx.errors import Error
from dsx.hooks import zero_stage
from dsx.native.devices import CPU
from dsx.state.meta import construction, files
from dsx.state.meta.assembly import Assembly
from dsx.state.meta.deferred import DeferredTensor, settle_all
from dsx.state.meta.recipes import Recipe
from dsx.versions import require_version


def _open(paths: list[str]) -> dict[str, DeferredTensor]:
    tensors = {}
    for path in paths:
        place = os.path.realpath(path), os.path.getsize(path)
        for key, each in files.hold_tensors(path).items():
            recipe = Recipe(each.contents.source, each.dtype, digest((place, key)))
            tensors[key] = DeferredTensor.follow(recipe, each.shape, CPU)
    return tensors


def _convert(
    stock: Callable[..., Any], converter: Any, name: str, **keywords: Any
) -> Any:
    """What only stacks, joins, cuts or transposes, as for experts, stays unread."""
    inputs = converter.materialize_tensors()
    recipes = [getattr(x, "recipe", None) for xs in inputs.values() for x in xs]
    results = {}
    # Whatever the cause, the converter then gets to run on values, and to report.
    with contextlib.suppress(Exception):
        trial = copy.deepcopy(converter)
        for pattern, tensors in inputs.items():
            trial.collected_tensors[pattern] = [Assembly(x.recipe, x) for x in tensors]
        made = stock(trial, name, **keywords | {"loading_info": None})
        results = {k: v[0] if isinstance(v, list) else v for k, v in made.items()}
    if not (results and all(recipes) and all(map(_is_assembly, results.values()))):
        converter.collected_tensors.update(inputs)
        return stock(converter, name, **keywords)
    labels = [recipe.label for recipe in recipes if recipe]
    return {
        key: DeferredTensor.follow(
            Recipe(each.source, each.dtype, digest((labels, key))), each.shape, CPU
        )
        for key, each in results.items()
    }


def _is_assembly(value: Any) -> bool:
    return isinstance(value, Assembly)


def _can_defer(paths: list[str] | None, config: Any) -> bool:
    places = {str(place) for place in (config.device_map or {}).values()}
    return (
        bool(paths)
        and all(str(path).endswith(".safetensors") for path in paths or ())
        and config.hf_quantizer is None
        and config.device_mesh is None
        and may_map_files(config)
        and places <= {"cpu"}
    )


def take_over_loading() -> None:
    """The library's own loader runs, on deferred tensors. So names, types, ties and
    missing keys are as it has them."""
    require_version("transformers")
    base: Any = sys.modules["transformers.modeling_utils"].PreTrainedModel
    converter: Any = sys.modules["transformers.core_model_loading"].WeightConverter
    load, build = base._load_pretrained_model, base._from_config.__func__

    @functools.wraps(load)
    def load_model(
        model: torch.nn.Module,
        state_dict: Any,
        checkpoint_files: list[str] | None,
        load_config: Any,
        *more: Any,
        **keywords: Any,
    ) -> Any:
        tensors = None
        if (
            state_dict is None
            and _can_defer(checkpoint_files, load_config)
            and (construction.is_deferring() or zero_stage.is_three())
        ):
            # It is for the library to say what is wrong with a file.
            with contextlib.suppress(Error, OSError):
                tensors = _open(checkpoint_files or [])
        if tensors is None:
            return load(
                model, state_dict, checkpoint_files, load_config, *more, **keywords
            )
        convert = functools.partialmethod(
            functools.partial(_convert, converter.convert)
        )
        with assigned(converter, "convert", convert):
            result = load(
                model, tensors, checkpoint_files, load_config, *more, **keywords
            )
        settle_all(model.buffers())
        return result

    @functools.wraps(build)
    def from_config(cls: Any, *args: Any, **keywords: Any) -> Any:
        defers = zero_stage.asks_for_init()
        with construction.deferring() if defers else contextlib.nullcontext():
            return build(cls, *args, **keywords)

    base._load_pretrained_model = staticmethod(load_model)
    base._from_config = classmethod(from_config)
