"""`dsx.iter_weights`: a sharded model's weights, whole, one after another."""

import collections
import copy
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from dsx.distributed.ranks import Ranks
from dsx.errors import Error
from dsx.model.engine import get_engine
from dsx.native.store import release_pages
from dsx.state.buckets import follow_views
from dsx.state.stand_ins import copy_whole


def _is_peft(module: Module, kind: str) -> bool:
    """Whether it is of that class, named from the package down. peft is optional."""
    path, _, name = f"peft.{kind}".rpartition(".")
    return isinstance(module, getattr(sys.modules.get(path), name, ()))


def _is_adapted(module: Module) -> bool:
    return _is_peft(module, "tuners.tuners_utils.BaseTunerLayer")


def _refuse(what: str, reason: object) -> NoReturn:
    raise Error(
        f"dsx.iter_weights cannot merge {what}: {reason}. Save the adapters apart from "
        "their base, with the model's save_pretrained"
    )


def _unwrap(module: Module) -> Module:
    """What takes the place of one of peft's wrappers, if that needs no merging."""
    wrapper: Any = module
    if _is_peft(module, "peft_model.PeftModel") or _is_peft(
        module, "mixed_model.PeftMixedModel"
    ):
        for name, config in wrapper.peft_config.items():
            is_merged = _is_peft(wrapper.base_model, "tuners.tuners_utils.BaseTuner")
            if config.is_prompt_learning or not is_merged:
                _refuse(
                    f"the adapter `{name}`",
                    f"a {type(config).__name__} changes no weights",
                )
        return _unwrap(wrapper.base_model)
    if _is_peft(module, "tuners.tuners_utils.BaseTuner"):
        try:
            wrapper._check_merge_allowed()
        except (ValueError, NotImplementedError) as error:
            _refuse("the adapters", error)
        return _unwrap(wrapper.model)
    if _is_peft(module, "utils.other.ModulesToSaveWrapper"):
        is_active = not wrapper.disable_adapters
        inner = wrapper.unload_and_optionally_merge_module(is_active, False, None)
        return _unwrap(inner)
    if _is_peft(module, "utils.other.TrainableTokensWrapper"):
        return _unwrap(wrapper.token_adapter)
    return module


def _walk(module: Module, path: str = "") -> Iterator[tuple[str, Module]]:
    """The base model's modules, down to the layers that have adapters. Each path ends
    with a dot."""
    module = _unwrap(module)
    yield path, module
    for name, child in () if _is_adapted(module) else module._modules.items():
        if child is not None:
            yield from _walk(child, f"{path}{name}.")


def _list_keys(module: Module) -> list[str]:
    """Of its own tensors in a `state_dict`."""
    hidden = module._non_persistent_buffers_set
    tensors = module._parameters | module._buffers
    return [key for key, x in tensors.items() if x is not None and key not in hidden]


@torch.inference_mode(False)
@torch.no_grad()
def _read(module: Module, key: str, ranks: Ranks) -> Tensor:
    """A whole copy. A buffer is rank 0's, as in a checkpoint."""
    if (parameter := module._parameters.get(key)) is None:
        whole = copy_whole(getattr(module, key)).contiguous()
        ranks.broadcast(whole, key)
        return whole
    whole = copy_whole(parameter)
    release_pages()
    return whole.contiguous()


def _copy(module: Module, ranks: Ranks) -> Module:
    """With whole tensors of its own. A deep copy would follow its hooks too."""
    twin = object.__new__(type(module))
    vars(twin).update(
        (key, copy.copy(value) if isinstance(value, dict | list | set) else value)
        for key, value in vars(module).items()
    )
    for key, parameter in module._parameters.items():
        if parameter is not None:
            twin._parameters[key] = Parameter(_read(module, key, ranks), False)
    for key in _list_keys(twin):
        if key in twin._buffers:
            twin._buffers[key] = _read(module, key, ranks)
    for key, child in module._modules.items():
        twin._modules[key] = None if child is None else _copy(child, ranks)
    return twin


@torch.inference_mode(False)
@torch.no_grad()
def _merge(path: str, layer: Module, ranks: Ranks) -> Module:
    """A whole copy of its base layer. peft merges, so that each of its methods and
    variants comes out as from `merge_and_unload`."""
    twin: Any = _copy(layer, ranks)
    try:
        with torch.autocast(ranks.device.type, enabled=False):
            for each in filter(_is_adapted, list(twin.modules())):
                if each.disable_adapters and each.merged:
                    each.unmerge()
                elif not (each.disable_adapters or each.merged):
                    each.merge()
    except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        _refuse(f"the adapter of `{path[:-1]}`", str(error).rstrip(".") or repr(error))
    if hasattr(twin, "unload_and_optionally_merge_module"):
        return twin.unload_and_optionally_merge_module(False, False, None)
    return twin.get_base_layer()


def _check(modules: list[tuple[str, Any]], ranks: Ranks) -> None:
    """Raises now what would otherwise leave a reader with half of the weights."""
    users = collections.defaultdict[int, dict[int, str]](dict)
    for path, module in modules:
        base = module.get_base_layer() if _is_adapted(module) else module
        for key, parameter in base._parameters.items():
            users[id(parameter)].setdefault(id(module), path + key)
    kinds = set()
    for path, layer in modules:
        if not _is_adapted(layer) or layer.disable_adapters:
            continue
        weight = layer.get_base_layer()._parameters.get("weight")
        # peft gives a tied layer the same new tokens.
        keeps_tie = _is_peft(
            layer, "tuners.trainable_tokens.layer.TrainableTokensLayer"
        )
        if weight is not None and len(users[id(weight)]) > 1 and not keeps_tie:
            names = " and ".join(f"`{name}`" for name in users[id(weight)].values())
            _refuse(f"the adapter of `{path[:-1]}`", f"{names} are tied")
        variants = getattr(layer, "lora_variant", {}).values()
        groups = getattr(layer.get_base_layer(), "groups", 1)
        if (kind := (type(layer), groups, *map(type, variants))) not in kinds:
            kinds.add(kind)
            _merge(path, layer, ranks)


def _iterate(
    modules: list[tuple[str, Module]], ranks: Ranks
) -> Iterator[tuple[str, Tensor]]:
    for path, module in modules:
        if not _is_adapted(module):
            for key in _list_keys(module):
                yield path + key, _read(module, key, ranks)
            continue
        for inner, part in _walk(_merge(path, module, ranks), path):
            for key in _list_keys(part):
                yield inner + key, getattr(part, key).detach()


def iter_weights(model: Module) -> Iterator[tuple[str, Tensor]]:
    """Yields `(name, whole tensor)` for each parameter and persistent buffer of a
    compiled model, under any layout. All ranks iterate, between steps.

    Each tensor is all-gathered when its turn comes, and is the caller's own copy. With
    `precision`, these are the fp32 master weights. peft's active adapters are merged
    into the copies, which have the base model's names. Adapters that cannot be merged
    raise before the first tensor.
    """
    ranks = get_engine(model, "iter_weights").ranks
    follow_views(model.parameters())
    modules = list(_walk(model))
    _check(modules, ranks)
    return _iterate(modules, ranks)
