"""The checks of what other libraries' scripts lean on. Each is as those in `checks`
are."""

import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import dsx
import foreign_runs
from checks import compile_on, compute_loss
from decoder import Decoder, make_batch
from dsx.cli import diagnosis, doctor
from dsx.distributed.links import probe_links
from dsx.distributed.ranks import Ranks
from dsx.hooks.pytorch import DistributedDataParallel
from dsx.model.engine import get_engine
from dsx.model.state_dicts import bring_to_host
from dsx.options import Options
from dsx.state.meta import construction
from dsx.state.meta.deferred import DeferredTensor
from eager import (
    assert_gradients_match,
    assert_weights_match,
    backward_on_both,
    count_ranks,
)


def check_ddp(device):
    """With `device_ids`, it moves a batch from the host itself."""
    oracle, batches = Decoder(), [make_batch(2, 6, seed) for seed in range(2)]
    model = compile_on(device, oracle, zero=3)
    wrapper = DistributedDataParallel(model, device_ids=[device])
    backward_on_both(
        model, oracle, lambda m, r: (wrapper if m is model else m)(**batches[r])
    )
    assert_gradients_match(model, oracle)


def check_deferred_weights(device):
    """A model that is built for ZeRO-3 moves to the device without its values."""
    with construction.deferring():
        model, oracle = Decoder(width=96), Decoder(width=96)
    assert type(model.to(device).head.weight) is DeferredTensor
    batch = make_batch(2, 6, 0)
    dsx.compile(model, zero=3)
    backward_on_both(model, oracle, lambda m, _: compute_loss(m, batch))
    assert_gradients_match(model, oracle)


def check_whole_weights(device):
    oracle = Decoder()
    model = compile_on(device, oracle, zero=3)
    compute_loss(model, make_batch(2, 6, 0))
    streamed = dict(dsx.iter_weights(model))
    assert {each.device for each in streamed.values()} == {device}
    for found in (streamed, bring_to_host(model.state_dict())):
        on_host = {name: each.cpu() for name, each in found.items()}
        torch.testing.assert_close(on_host, dict(oracle.state_dict()))


def check_foreign_checkpoint(device):
    """One in FSDP's format."""
    weights, state = get_state_dict(*foreign_runs.train_eagerly(2)[:2])
    model = dsx.compile(foreign_runs.Network(seed=1).to(device), zero=3)
    optimizer = dsx.optim.AdamW(foreign_runs.list_groups(model))
    ranks = get_engine(model, "").ranks
    with tempfile.TemporaryDirectory() as own:
        folder = ranks.exchange(own, "the folder")[0]
        if folder == own:
            tree = {"model": weights, "optim": state}
            writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
            dcp.save(tree, storage_writer=writer, no_dist=True)
        ranks.exchange(None, "the end of the save")
        dsx.load(folder, model, optimizer)
        model(foreign_runs.make_batch(2, (0, 1)).to(device)).backward()
        optimizer.step()
        assert_weights_match(model, foreign_runs.train_eagerly(3)[0])


def check_doctor(device):
    ranks = Ranks(Options(pp=count_ranks()))
    ranks.use_device(device)
    assert [link.is_intact for link in probe_links(ranks)] == [True]
    assert not doctor.train_one_step(ranks, device).faults
    if device.type == "cuda":
        assert not diagnosis.examine_rank(device, ranks.count).faults


CHECKS = [
    check_doctor,
    check_ddp,
    check_deferred_weights,
    check_whole_weights,
    check_foreign_checkpoint,
]
