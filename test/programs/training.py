"""Takes a case's steps on one rank, with the compiled model and with the oracle."""

import contextlib
import copy
import functools
import hashlib
import tempfile
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import get_total_norm

import dsx
from dsx.model.engine import get_engine
from eager import (
    assert_tensors_match,
    clipped_step_on_both,
    compile_beside_eager,
    count_ranks,
    list_gradients,
)
from programs.drawing import STEP_SETTINGS
from programs.network import Network, compute_loss, fill, list_terms, make_batch

MAX_NORM = 1.0
TIMEOUT = 60


_buffers = weakref.WeakKeyDictionary()


# Of the norm of all that is compared; seeds 0 to 299 reach 0.018 and 0.0012. Weights
# are then not updated.
_ROUNDING = {"bf16": 0.03, "fp16": 0.003}


def _assert_all_match(found, expected, precision):
    if precision is None:
        return assert_tensors_match(found, expected)
    assert found.keys() == expected.keys()
    errors = [found[name] - wanted for name, wanted in expected.items()]
    error, whole = map(get_total_norm, (errors, list(expected.values())))
    assert error <= _ROUNDING[precision] * (whole + 0.1), (
        f"off by {error:.3g} of {whole:.3g}"
    )


def _assert_close(found, expected, precision):
    bound = _ROUNDING.get(precision, 1e-4)
    torch.testing.assert_close(found, expected, rtol=bound, atol=bound / 10)


def _forward(model, step, inputs, labels):
    """The outputs, with the loss among them wherever it is computed."""
    if model.settings.loss_inside:
        outputs = model(**inputs, labels=labels)
        loss = outputs["loss"]
    else:
        outputs = model(**inputs)
        loss = compute_loss(model.settings, outputs, labels)
    if step["uses_other_outputs"] and step["loop"] != "forward_backward":
        others = [outputs[k] for k in ("logits", "stem", "last") if k in outputs]
        loss = loss + sum(other.sin().mean() for other in others)
    return {**outputs, "loss": loss}


def _share_masks(model):
    """Those that dropout has drawn since the last call, for each data rank."""
    own = dsx.data_shard(model)[0], [mask.clone() for mask in model.masks]
    model.masks.clear()
    found = [own] * count_ranks()
    if count_ranks() > 1:
        dist.all_gather_object(found, own)
    return {index: iter(masks) for index, masks in found}


def _run_oracle(model, oracle, step, batches):
    """The outputs of each rank's micro-batches, with the terms of their losses."""
    masks, notes = _share_masks(model), []
    results = [[] for _ in batches]
    count, in_one_call = max(map(len, batches)), step["loop"] == "forward_backward"
    # Each rank's buffers, and whether DDP would now give all those of the first.
    kept, is_due = _buffers.get(oracle, ([copy.deepcopy([*oracle.buffers()])], True))
    for number in range(count):
        kept = kept[:1] * len(batches) if is_due else kept
        for rank, own in enumerate(batches):
            if number >= len(own):
                continue
            _set_buffers(oracle, kept[rank])
            oracle.given_masks = masks[rank]
            outputs = _forward(oracle, step, *own[number])
            results[rank].append(outputs)
            notes += oracle.notes * (rank == dsx.data_shard(model)[0])
            oracle.notes.clear()
            kept[rank] = [buffer.clone() for buffer in oracle.buffers()]
        defers = (step["no_sync"] or in_one_call) and number + 1 < count
        is_due = torch.is_grad_enabled() and not defers
    _buffers[oracle] = kept, is_due
    _set_buffers(oracle, kept[0])
    # Each forward has had its effects, once and in turn.
    assert [length for length, _ in model.notes] == [length for length, _ in notes]
    if notes:
        means = (
            dict(enumerate(x.clone() for _, x in each)) for each in (model.notes, notes)
        )
        _assert_all_match(*means, step["precision"])
    model.notes.clear()
    return results


def _set_buffers(model, values):
    for buffer, value in zip(model.buffers(), values, strict=True):
        # The backwards are yet to come, and have saved what they need.
        buffer.data = value.clone()


def _loop_plainly(model, oracle, step, batches):
    index, count = dsx.data_shard(model)
    own = copy.deepcopy(batches[index])
    found = []
    for number, batch in enumerate(own):
        defers = step["no_sync"] and number + 1 < len(own)
        with dsx.no_sync(model) if defers else contextlib.nullcontext():
            found.append(_forward(model, step, *batch))
            if step["loop"] == "plain" and torch.is_grad_enabled():
                found[-1]["loss"].backward()
    if step["loop"] == "two_forwards" and torch.is_grad_enabled():
        sum(outputs["loss"] for outputs in found).backward()
    results, precision = _run_oracle(model, oracle, step, batches), step["precision"]
    if torch.is_grad_enabled():
        (sum(o["loss"] for each in results for o in each) / count).backward()
    for outputs, wanted in zip(found, results[index], strict=True):
        _assert_close(outputs["loss"], wanted["loss"], precision)
        with torch.no_grad():
            pair = ({k: v.double() for k, v in o.items()} for o in (outputs, wanted))
            _assert_all_match(*pair, precision)
    for (inputs, _), (wanted, _) in zip(own, batches[index], strict=True):
        if wanted["inputs"].grad is not None:
            # An input is one rank's own, so its gradient is not averaged.
            _assert_all_match(
                {"the input": inputs["inputs"].grad},
                {"the input": wanted["inputs"].grad * count},
                precision,
            )


def _loop_in_one_call(model, oracle, step, batches):
    own = copy.deepcopy(batches[dsx.data_shard(model)[0]])
    settings = oracle.settings
    if settings.loss_inside:
        loss = dsx.forward_backward(model, [{**x, "labels": y} for x, y in own])
    else:
        loss_fn = functools.partial(compute_loss, settings)
        loss = dsx.forward_backward(model, own, loss_fn)
    results = _run_oracle(model, oracle, step, batches)
    pairs = zip(sum(results, []), sum(batches, []), strict=True)  # noqa: RUF017
    columns = zip(*(list_terms(settings, o, y) for o, (_, y) in pairs), strict=True)
    expected = sum(_weigh(column) for column in columns)
    _assert_close(loss, expected.detach(), step["precision"])
    if torch.is_grad_enabled():
        expected.backward()


def _weigh(column):
    """One term of the loss, from all micro-batches."""
    if column[0][1] is None:
        return sum(term for term, _ in column)
    total = sum(count for _, count in column)
    # The mean over no targets is NaN. As in one batch, those rows give zero gradients.
    return sum((x if n else x.nan_to_num()) * n / total for x, n in column)


def _make_batches(settings, seed, step):
    # Some micro-batch must have targets, and the plain loop has no shares.
    lacks = step["lacks_targets"] and step["loop"] == "forward_backward"
    return [
        [
            make_batch(settings, seed + 10 * rank + n, *shape, not lacks or n != 1)
            for n, shape in enumerate(shapes)
        ]
        for rank, shapes in enumerate(step["shapes"])
    ]


def _change(model, step):
    firsts = dict(enumerate(model.firsts))
    model.skipped = firsts.get(step["skips_block"])
    model.train(not step["in_eval_mode"])
    if (first := firsts.get(step["freezes_or_thaws_block"])) is not None:
        for weight in model.blocks[first].parameters():
            weight.requires_grad_(not weight.requires_grad)


def _replay_cleanly(model, optimizer):
    """The gradients are spoilt after the backwards, so a replay must find nothing."""
    for gradient in list_gradients(model).values():
        gradient.fill_(torch.nan)
    with pytest.raises(dsx.AnomalyError, match="came out clean"):
        optimizer.step()


def _take_steps(case, model, oracle):
    reference = torch.optim.SGD(oracle.parameters(), lr=0.1)
    optimizers = {
        "stock": torch.optim.SGD(model.parameters(), lr=0.1),
        "compiled": dsx.optim.SGD(model.parameters(), lr=0.1, max_grad_norm=MAX_NORM),
    }
    bits = hashlib.sha256()
    for number, given in enumerate(case["steps"]):
        step = fill(STEP_SETTINGS, given) | given
        step["precision"] = precision = case["options"].get("precision")
        for either in (model, oracle):
            _change(either, step)
            either.set_temperature(1 + number / 2)
        batches = _make_batches(oracle.settings, case["seed"] + 1000 * number, step)
        if case.get("is_twin"):
            batches = [[batch for own in batches for batch in own]]
        in_one_call = step["loop"] == "forward_backward"
        with torch.set_grad_enabled(not step["evaluates"]):
            (_loop_in_one_call if in_one_call else _loop_plainly)(
                model, oracle, step, batches
            )
        if step["evaluates"]:
            continue
        with dsx.gathered(model, grads=True):
            _assert_all_match(*map(list_gradients, (model, oracle)), precision)
            for tensor in (*model.parameters(), *list_gradients(model).values()):
                bits.update(tensor.detach().numpy().tobytes())
        is_last = number + 1 == len(case["steps"])
        if is_last and "detect_anomaly" in case["options"] and precision != "fp16":
            _replay_cleanly(model, optimizers["compiled"])
        elif step["update"] and not precision:
            optimizer = optimizers[step["update"]]
            clipped_step_on_both(model, oracle, optimizer, reference, MAX_NORM)
        if step["update"] or not step["keeps_gradients"]:
            for either in (model, oracle):
                either.zero_grad(set_to_none=not step["keeps_gradients"])
    return bits.hexdigest()


def train(case):
    """Raises if dsx refuses the case, or if any result is not the oracle's. The result
    is a checksum of each step's weights and gradients."""
    torch.manual_seed(case["seed"])
    network = Network(case["model"], case["blocks"])
    options = {"timeout": TIMEOUT, **case["options"]}
    with tempfile.TemporaryDirectory() as folder:
        if options.get("offload_dir"):
            options["offload_dir"] = folder
        model, oracle = compile_beside_eager(network, **options)
        checksum = _take_steps(case, model, oracle)
    # What runs eagerly for no cause would match the oracle, and prove nothing.
    eager = get_engine(model, "").entries.root.eager
    assert eager is None or not eager.cause.is_lasting
    if all(block["kind"] != "break" for block in case["blocks"]):
        assert dsx.explain(model).graph_breaks == 0, str(dsx.explain(model))
    return checksum
