"""Takes a case's steps on one rank, with the compiled model and with the oracle."""

import contextlib
import copy
import functools
import tempfile
import warnings
import weakref

import torch

import dsx
from eager import (
    assert_gradients_match,
    assert_tensors_match,
    clipped_step_on_both,
    compile_beside_eager,
)
from programs.drawing import STEP_SETTINGS
from programs.network import Network, compute_loss, fill, make_batch, weigh

MAX_NORM = 1.0
TIMEOUT = 60


_buffers = weakref.WeakKeyDictionary()


def _assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def _forward(model, step, inputs, labels):
    """The outputs, with the loss among them wherever it is computed."""
    if model.settings.loss_inside:
        outputs = model(**inputs, labels=labels)
        loss = outputs["loss"]
    else:
        outputs = model(**inputs)
        loss = compute_loss(model.settings.loss, outputs, labels)
    if step["uses_other_outputs"] and step["loop"] != "forward_backward":
        others = [outputs[k] for k in ("logits", "stem", "last") if k in outputs]
        loss = loss + sum(other.sin().mean() for other in others)
    return {**outputs, "loss": loss}


def _run_oracle(oracle, step, batches, shares):
    """The outputs of each rank's micro-batches, whose gradients count by `shares`."""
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
            outputs = _forward(oracle, step, *own[number])
            if torch.is_grad_enabled():
                loss, share = outputs["loss"], shares[rank][number]
                loss.backward(torch.full_like(loss, share))
            results[rank].append(outputs)
            kept[rank] = [buffer.clone() for buffer in oracle.buffers()]
        defers = (step["no_sync"] or in_one_call) and number + 1 < count
        is_due = torch.is_grad_enabled() and not defers
    _buffers[oracle] = kept, is_due
    _set_buffers(oracle, kept[0])
    return results


def _set_buffers(model, values):
    for buffer, value in zip(model.buffers(), values, strict=True):
        buffer.copy_(value)


def _loop_plainly(model, oracle, step, batches):
    index, count = dsx.data_shard(model)
    own = copy.deepcopy(batches[index])
    shares = [[1 / count] * len(each) for each in batches]
    expected = _run_oracle(oracle, step, batches, shares)[index]
    found = []
    for number, batch in enumerate(own):
        defers = step["no_sync"] and number + 1 < len(own)
        with dsx.no_sync(model) if defers else contextlib.nullcontext():
            found.append(_forward(model, step, *batch))
            if step["loop"] == "plain" and torch.is_grad_enabled():
                found[-1]["loss"].backward()
    if step["loop"] == "two_forwards" and torch.is_grad_enabled():
        sum(outputs["loss"] for outputs in found).backward()
    for outputs, wanted in zip(found, expected, strict=True):
        _assert_close(outputs["loss"], wanted["loss"])
        with torch.no_grad():
            assert_tensors_match(
                *({k: v.double() for k, v in o.items()} for o in (outputs, wanted))
            )
    for (inputs, _), (wanted, _) in zip(own, batches[index], strict=True):
        if wanted["inputs"].grad is not None:
            # An input is one rank's own, so its gradient is not averaged.
            assert_tensors_match(
                {"the input": inputs["inputs"].grad},
                {"the input": wanted["inputs"].grad * count},
            )


def _loop_in_one_call(model, oracle, step, batches):
    own = copy.deepcopy(batches[dsx.data_shard(model)[0]])
    settings = oracle.settings
    if settings.loss_inside:
        loss = dsx.forward_backward(model, [{**x, "labels": y} for x, y in own])
    else:
        loss_fn = functools.partial(compute_loss, settings.loss)
        loss = dsx.forward_backward(model, own, loss_fn)
    weights = [[weigh(settings, labels) for _, labels in each] for each in batches]
    shares = [[w / sum(map(sum, weights)) for w in each] for each in weights]
    results = _run_oracle(oracle, step, batches, shares)
    terms = zip(sum(results, []), sum(shares, []), strict=True)  # noqa: RUF017
    _assert_close(loss, sum(o["loss"].detach() * share for o, share in terms if share))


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


def _take_steps(case, model, oracle):
    reference = torch.optim.SGD(oracle.parameters(), lr=0.1)
    optimizers = {
        "stock": torch.optim.SGD(model.parameters(), lr=0.1),
        "compiled": dsx.optim.SGD(model.parameters(), lr=0.1, max_grad_norm=MAX_NORM),
    }
    for number, given in enumerate(case["steps"]):
        step = fill(STEP_SETTINGS, given) | given
        for either in (model, oracle):
            _change(either, step)
        batches = _make_batches(oracle.settings, case["seed"] + 1000 * number, step)
        in_one_call = step["loop"] == "forward_backward"
        with torch.set_grad_enabled(not step["evaluates"]):
            (_loop_in_one_call if in_one_call else _loop_plainly)(
                model, oracle, step, batches
            )
        if step["evaluates"]:
            continue
        assert_gradients_match(model, oracle)
        if step["update"]:
            optimizer = optimizers[step["update"]]
            clipped_step_on_both(model, oracle, optimizer, reference, MAX_NORM)
        if step["update"] or not step["keeps_gradients"]:
            for either in (model, oracle):
                either.zero_grad(set_to_none=not step["keeps_gradients"])


def train(case):
    """Raises if dsx refuses the case, or if any result is not the oracle's."""
    torch.manual_seed(case["seed"])
    network = Network(case["model"], case["blocks"])
    options = {"timeout": TIMEOUT, **case["options"]}
    # What runs eagerly for no cause would match the oracle, and prove nothing.
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("error", "dsx runs all of")
        if options.get("offload_dir"):
            options["offload_dir"] = folder
        model, oracle = compile_beside_eager(network, **options)
        _take_steps(case, model, oracle)
    if all(block["kind"] != "break" for block in case["blocks"]):
        assert dsx.explain(model).graph_breaks == 0, str(dsx.explain(model))
