"""Runs a function on several ranks of this host, as torchrun would.

The ranks are forked from a server that has imported PyTorch once, so a launch takes a
fraction of a second. Everything listens on the loopback interface only.
"""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist

multiprocessing.set_forkserver_preload(
    ["torch", "torch._dynamo", "transformers.modeling_utils", "pytest", "dsx"]
)


def _run_rank(
    environment: dict[str, str], pipe: Any, function: Callable[..., Any], args: Any
) -> None:
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        # Plain pickle: PyTorch's own would share tensors through this process.
        message = pickle.dumps((True, function(*args)))
    except BaseException:
        message = pickle.dumps((False, traceback.format_exc()))
    pipe.send_bytes(message)


def host_store(ranks: int) -> tuple[dist.Store, list[dict[str, str]]]:
    """A store that must outlive the ranks, and the environment of each rank."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
    )
    common = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    return store, [
        {**common, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)
    ]


def launch(
    ranks: int,
    function: Callable[..., Any],
    *args: Any,
    timeout: float = 300,
    may_die: Collection[int] = (),
    fork: bool = True,
) -> list[Any]:
    """What `function(*args)` returns on each rank. It must be a module's global.

    Raises AssertionError, with the tracebacks, if a rank raises, hangs, or dies
    without being in `may_die`. The result of one that does die is None. Without
    `fork`, each rank is a new interpreter.
    """
    context: Any = multiprocessing.get_context("forkserver" if fork else "spawn")
    _store, environments = host_store(ranks)
    processes, pending = [], {}
    for rank, environment in enumerate(environments):
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(
            target=_run_rank, args=(environment, writer, function, args)
        )
        process.start()
        writer.close()
        processes.append(process)
        pending[reader] = rank

    results: list[Any] = [None] * ranks
    problems = []
    deadline = time.monotonic() + timeout
    try:
        while pending and (left := deadline - time.monotonic()) > 0:
            ready: list[Any] = multiprocessing.connection.wait(list(pending), left)
            for reader in ready:
                rank = pending.pop(reader)
                try:
                    returned, results[rank] = pickle.loads(reader.recv_bytes())
                except EOFError:
                    if rank not in may_die:
                        processes[rank].join()
                        code = processes[rank].exitcode
                        problems.append(f"rank {rank} died with status {code}")
                    continue
                if not returned:
                    problems.append(f"rank {rank} raised:\n{results[rank]}")
        problems += [
            f"rank {rank} still runs after {timeout:.0f} s" for rank in pending.values()
        ]
    finally:
        for process in processes:
            process.kill()
            process.join()
    assert not problems, "\n".join(problems)
    return results


def launch_script(
    ranks: int, source: str, **variables: str
) -> list[subprocess.CompletedProcess[str]]:
    """Runs `source` in real interpreters: forked ranks skip the clean-up at exit."""
    _store, environments = host_store(ranks)
    command, pipe = [sys.executable, "-c", source], subprocess.PIPE
    processes = [
        subprocess.Popen(
            command, env=environment | variables, stdout=pipe, stderr=pipe, text=True
        )
        for environment in environments
    ]
    results = []
    try:
        for process in processes:
            output, errors = process.communicate(timeout=120)
            sys.stderr.write(errors)
            results.append(
                subprocess.CompletedProcess(command, process.returncode, output, errors)
            )
    finally:
        for process in processes:
            process.kill()
    return results
