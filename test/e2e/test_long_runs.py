"""A long run of changing shapes does not grow."""

import random
import resource
from pathlib import Path

import pytest

import dsx
import models
from eager import get_rank
from launch import launch


def measure_resident_mebibytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 2**20


def train_long(path, options):
    model = dsx.compile(models.build("llama"), **options)
    optimizer = dsx.optim.AdamW(model.parameters(), max_grad_norm=1.0)
    chance, sizes = random.Random(dsx.data_shard(model)[0]), []
    for step in range(1100):
        batch = models.batch(
            "llama", chance.randint(2, 8), chance.randint(4, 128), step
        )
        dsx.forward_backward(model, [batch])
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            dsx.save(path, model, optimizer, get_rank(), wait=step % 100 == 0)
        sizes.append(measure_resident_mebibytes())
    return max(sizes[100:200]), max(sizes[-100:])


@pytest.mark.full
@pytest.mark.parametrize("options", [{"zero": 3}, {"pp": 2}, {"tp": 2}], ids=str)
def test_resident_memory_is_flat(tmp_path, options):
    for early, late in launch(2, train_long, tmp_path, options):
        assert late < early * 1.01
