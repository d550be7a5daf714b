"""What dsx itself carries from step to step: the loss scale, the errors of LoCo, and
the turn of the peers that average. It exists only from a model's first call on."""

import dataclasses
import weakref

from dsx.agreement import digest
from dsx.checkpoint import values
from dsx.checkpoint.stored import StoredTensor
from dsx.checkpoint.weights import Tree
from dsx.engine import Engine

# What was loaded before that call.
_waiting: weakref.WeakKeyDictionary[Engine, Tree] = weakref.WeakKeyDictionary()


def describe_mesh(engine: Engine) -> Tree:
    names = ("dp", "pp", "sp", "tp", "ep", "zero")
    return {name: int(getattr(engine.options, name)) for name in names}


def describe(engine: Engine) -> Tree:
    """All but `carried` is the same on all ranks."""
    tree: Tree = {"link_bytes": engine.options.link_bytes, "carried": None}
    if (parameters := engine.parameters) is None:
        return tree | _waiting.get(engine, {})
    if parameters.loss_scale is not None:
        tree["loss_scale"] = parameters.loss_scale.get_state()
    if engine.averager is not None:
        tree["averagings"] = engine.averager.steps
    tree["carried"] = [digest(parameters.layout), dict(parameters.carried)]
    return tree


def restore(engine: Engine, tree: Tree, same_mesh: bool) -> None:
    tree = values.map_tensors(tree, StoredTensor.read)
    if engine.parameters is not None:
        _apply(engine, tree)
        return
    # Another measurement could give other buckets, and so sums in another order.
    if same_mesh and engine.options.link_bytes and tree["link_bytes"]:
        link_bytes = int(tree["link_bytes"])
        engine.options = dataclasses.replace(engine.options, link_bytes=link_bytes)
    if engine not in _waiting:
        engine.after_layout.append(lambda: _apply(engine, _waiting.pop(engine)))
    _waiting[engine] = tree


def _apply(engine: Engine, tree: Tree) -> None:
    parameters = engine.parameters
    assert parameters is not None
    # As after a step, the next forward gathers them, which may be lossy.
    for bucket in parameters.buckets:
        bucket.touch()
    if parameters.loss_scale is not None and "loss_scale" in tree:
        parameters.loss_scale.set_state(tree["loss_scale"])
    if engine.averager is not None:
        engine.averager.steps = tree.get("averagings", 0)
    layout, carried = tree["carried"] or (None, {})
    parameters.carried = {
        number: (tensor.to(engine.ranks.device), uses)
        for number, (tensor, uses) in carried.items()
        if layout == digest(parameters.layout)
    }
