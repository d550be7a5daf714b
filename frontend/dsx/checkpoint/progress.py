"""What dsx itself carries from step to step: the loss scale, the errors of LoCo, the
turn of the peers that average, and a reproducible model's seed. All but that exists
only from a model's first call on."""

import weakref

from dsx.checkpoint import values
from dsx.checkpoint.weights import Tree
from dsx.distributed.hashing import digest
from dsx.model.engine import Engine

# What was loaded before that call.
_waiting: weakref.WeakKeyDictionary[Engine, Tree] = weakref.WeakKeyDictionary()


def describe_mesh(engine: Engine) -> Tree:
    names = ("dp", "pp", "sp", "tp", "ep", "zero")
    return {name: int(getattr(engine.options, name)) for name in names}


def describe(engine: Engine) -> Tree:
    """All but `carried` is the same on all ranks."""
    tree: Tree = {"link_bytes": engine.options.link_bytes, "carried": None}
    if (reproduction := engine.reproduction) is not None:
        tree["seed"] = [reproduction.seed, reproduction.steps]
    if (context := engine.context) is None:
        return tree | _waiting.get(engine, {})
    parameters = context.parameters
    if parameters.loss_scale is not None:
        tree["loss_scale"] = parameters.loss_scale.get_state()
    if context.averager is not None:
        tree["averagings"] = context.averager.steps
    tree["carried"] = [digest(parameters.layout), dict(parameters.carried)]
    return tree


def restore(engine: Engine, tree: Tree, same_mesh: bool) -> None:
    tree = values.read_tensors(tree)
    if (seed := tree.pop("seed", None)) and engine.reproduction is not None:
        engine.reproduction.seed, engine.reproduction.steps = seed
    if engine.parameters is not None:
        _apply(engine, tree)
        return
    # Another measurement could give other buckets, and so sums in another order.
    if same_mesh and engine.options.link_bytes and tree["link_bytes"]:
        engine.builder.amend(link_bytes=int(tree["link_bytes"]))
    if engine not in _waiting:
        engine.startup.after_layout(lambda: _apply(engine, _waiting.pop(engine)))
    _waiting[engine] = tree


def _apply(engine: Engine, tree: Tree) -> None:
    context = engine.context
    assert context is not None
    parameters = context.parameters
    # As after a step, the next forward gathers them, which may be lossy.
    for bucket in parameters.buckets:
        bucket.touch()
    if parameters.loss_scale is not None and "loss_scale" in tree:
        parameters.loss_scale.set_state(tree["loss_scale"])
    if context.averager is not None:
        context.averager.resume(tree.get("averagings", 0))
    layout, carried = tree["carried"] or (None, {})
    parameters.restore_carried(carried if layout == digest(parameters.layout) else {})
