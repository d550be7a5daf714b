"""A checkpoint's file has the bytes written, however they fall into blocks."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from dsx.checkpoint.writer import DirectWriter

_SIZES = st.integers(0, 5000) | st.sampled_from([4 << 20, 8 << 20, (8 << 20) + 1])


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(sizes=st.lists(_SIZES, max_size=4))
def test_the_file_holds_what_was_written(tmp_path_factory, sizes):
    path = tmp_path_factory.mktemp("direct") / "file"
    parts = [random.Random(seed).randbytes(size) for seed, size in enumerate(sizes)]
    with path.open("xb", buffering=0) as raw:
        writer = DirectWriter(raw)
        for part in parts:
            writer.write(part)
        writer.finish()
    assert path.read_bytes() == b"".join(parts)
    path.unlink()
