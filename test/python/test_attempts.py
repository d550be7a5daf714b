"""The ranks of a restarted job meet in a store that the last attempt has used."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import dsx
from dsx.distributed import restarts


def test_each_attempt_has_keys_of_its_own():
    store, chance = dist.HashStore(), random.Random(0)

    def join(rank, delay, count):
        time.sleep(delay)
        return restarts.enter(store, rank, count, 30)

    for count in (3, 3, 2, 4, 1, 4):
        delays = [chance.random() / 20 for _ in range(count)]
        with ThreadPoolExecutor(count) as pool:
            parts = list(pool.map(join, range(count), delays, [count] * count))
        assert [part.add("ranks", 1) for part in parts] == list(range(1, count + 1))
    for rank in (0, 1):
        with pytest.raises(dsx.Error, match=f"rank {1 - rank} did not reach"):
            restarts.enter(store, rank, 2, 0.05)
