"""Whole training runs on the doubles in doubles/, over real processes.

Everything but the hardware is the product's: capture with tensors on a device, PTX,
the CUDA back end and the NCCL transport. No GPU is involved.
"""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import time
import types

import pytest
import torch

import batch_checks
import batches
import checks
import dense_checks
import dsx
import eager_checks
import expert_checks
import library_checks
import method_checks
import models
import safeguard_checks
from decoder import Decoder, make_batch
from dsx.native import cuda_graphs, devices, runtime
from dsx.native.compiler import DSX_OPT
from eager import get_rank
from kernel_checks import BUILD, check_norms
from launch import launch, launch_script
from report import SHARINGS, find_sharing

DOUBLES = BUILD / "test/libdsx_gpu_doubles.so"

pytestmark = pytest.mark.skipif(
    not hasattr(runtime, "Gpu"), reason="dsx was built without CUDA's headers"
)


def get_doubles():
    library = ctypes.CDLL(DOUBLES)
    library.dsxTakeGpuFault.restype = ctypes.c_char_p
    return library


def record_graph(work):
    """As a graph does, the work keeps the addresses and sizes that it had at first."""
    function = ctypes.CFUNCTYPE(None)(work)
    return function, ctypes.cast(function, ctypes.c_void_p).value


def install():
    """Returns the rank's device. A process cannot be rid of it again."""
    get_doubles()
    torch.utils.rename_privateuse1_backend("gpu")
    module = types.ModuleType("gpu")
    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.manual_seed_all = lambda seed: None
    module.current_device = torch.accelerator.current_device_index
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch._register_device_module("gpu", module)
    devices.LIBRARIES["gpu"] = devices.Libraries(str(DOUBLES), str(DOUBLES))
    cuda_graphs.RECORDERS["gpu"] = record_graph
    # Not the current device: a script need not set that.
    return torch.device("gpu", 1 + get_rank())


def install_and_run(check, *args):
    device = install()
    torch.manual_seed(0)
    result = check(device, *args)
    assert not (fault := get_doubles().dsxTakeGpuFault()), fault
    return result


def on_doubles(ranks, check, *args, **settings):
    return launch(ranks, install_and_run, check, *args, **settings)


@contextlib.contextmanager
def forbid_waiting():
    count = get_doubles().dsxCountSynchronizations
    before = count()
    yield
    assert count() == before, "the host has waited for the device"


@pytest.mark.parametrize(
    "part", [0, *(pytest.param(p, marks=pytest.mark.full) for p in (1, 2, 3))]
)
def test_ops(part):
    on_doubles(1, checks.check_ops, part, 4)


@pytest.mark.parametrize(
    "check",
    [
        checks.check_loop_nests,
        checks.check_dropout,
        checks.check_dropout_in_graphs,
        checks.check_host_tensors,
        checks.check_default_device,
        checks.check_fp8_matmul,
        checks.check_nccl_alone,
        checks.check_parking,
        check_norms,
        dense_checks.check_results_in_place,
        pytest.param(checks.check_long_attention_in_graphs, marks=pytest.mark.full),
    ],
)
def test_on_one_rank(check):
    on_doubles(1, check)


def count_attention_calls(device):
    checks.check_attention(device)
    checks.check_long_attention(device)
    return [get_doubles().dsxCountAttention(kernel) for kernel in range(3)]


def test_attention_goes_to_the_fused_kernels():
    # Of eight short forwards and backwards, two are in 16 bits and have no mask.
    assert on_doubles(1, count_attention_calls) == [[12, 4, 8]]


@pytest.mark.parametrize(
    "seeds", [range(10), pytest.param(range(10, 60), marks=pytest.mark.full)]
)
def test_drawn_masks(seeds):
    on_doubles(1, batch_checks.check_masks, seeds)


def test_token_scores_are_split_by_vocabulary():
    on_doubles(1, batch_checks.check_token_scores, {})
    report = on_doubles(2, batch_checks.check_token_scores, {"tp": 2})[0]
    assert "all_reduce of f32" in report
    assert not re.search(r"all_(gather|reduce) of (bucket|f32\[\w+, 2048)", report)


def test_dropout_in_documents():
    on_doubles(1, batch_checks.check_dropout_in_documents)


@pytest.mark.parametrize(
    "layout",
    [
        batch_checks.LAYOUTS[0],
        pytest.param(batch_checks.LAYOUTS[1], marks=pytest.mark.full),
    ],
    ids=str,
)
def test_padded_and_packed_batches(layout):
    on_doubles(layout[0], batch_checks.check_batches, layout[1])


def count_kernels(device, name, folder):
    """For each kind of batch, the calls of each kernel. And the report."""
    count, calls = get_doubles().dsxCountAttention, []
    oracle = batches.build(name)
    model = checks.compile_on(device, oracle, precision="bf16", dump_dir=folder)
    for kind in batches.KINDS:
        before, batch = [count(kernel) for kernel in range(3)], batches.draw(kind, 0, 6)
        loss = checks.compute_loss(model, batch)
        loss.backward()
        torch.testing.assert_close(loss.cpu(), oracle(**batch).loss, rtol=2e-2, atol=0)
        calls.append([count(kernel) - before[kernel] for kernel in range(3)])
    return calls, str(dsx.explain(model))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "gpt_oss" else pytest.mark.full)
        for name in batches.FAMILIES
    ],
)
def test_real_batches_go_to_flash_without_a_mask(name, tmp_path):
    calls, report = on_doubles(1, count_kernels, name, tmp_path)[0]
    for efficient, flash, cudnn in calls:
        assert efficient == 0
        assert (flash + cudnn > 0) == (name != "gemma2")
    assert ("kernels have no soft cap" in report) == (name == "gemma2")
    assert ("narrower are padded" in report) == (name == "deepseek_v3")
    programs = [path.read_text() for path in tmp_path.glob("**/*-fuse.mlir")]
    operands = re.findall(
        r"dsx\.attention\w* [^:]*.*? : \((.*)\) ->", "".join(programs)
    )
    assert len(programs) == len(batches.KINDS)
    assert operands
    assert not any("i1[" in each for each in operands)
    assert "dense mask" not in report


def count_waits(device, layers):
    model = checks.compile_on(device, Decoder(layers=layers), precision="bf16")
    count, waits = get_doubles().dsxCountSynchronizations, []
    for kind in ("padded", "packed"):
        batch = checks.move(make_batch(2, 9, 0, kind=kind), device)
        for _ in range(2):
            before = count()
            model(**batch).backward()
        waits.append(count() - before)
    return waits


def count_waits_by_depth(device):
    return [count_waits(device, layers) for layers in (1, 3)]


def test_a_layer_with_a_mask_costs_no_wait():
    shallow, deep = on_doubles(1, count_waits_by_depth)[0]
    # The forward and the backward read the segments, and packing counts its tokens.
    assert shallow == deep == [3, 2]


def count_emptyings(device, options):
    sizes = [(2, 4096), (4096, 2)] * 2
    layers = (torch.nn.Linear(*size, bias=False) for size in sizes)
    model = checks.compile_on(device, torch.nn.Sequential(*layers), **options)
    count, counts = get_doubles().dsxCountEmptyings, []
    # A row takes 16 KiB.
    for rows in (6, 700, 1500, 1500, 7):
        before = count()
        model(torch.ones(rows, 2, device=device)).sum().backward()
        counts.append(count() - before)
    return counts[1:]


def test_outgrown_blocks_go_back_to_the_driver_except_in_a_pipeline():
    after_small, longer, same, shorter = on_doubles(1, count_emptyings, {})[0]
    assert longer >= 2
    assert after_small == same == shorter == 0
    assert on_doubles(2, count_emptyings, {"pp": 2}) == [[0, 0, 0, 0]] * 2


def check_experts_and_waits(device, options):
    expert_checks.check_experts(device, options)
    count = get_doubles().dsxCountSynchronizations
    return [expert_checks.count_waits(device, n, options, count) for n in (1, 3)]


def test_experts_cost_no_wait():
    assert on_doubles(1, check_experts_and_waits, {}) == [[0, 0]]


def test_experts_on_other_ranks_cost_a_wait_a_layer_and_one_in_the_backward():
    assert on_doubles(2, check_experts_and_waits, {"ep": 2}) == [[2, 4]] * 2


def test_the_report_counts_those_waits_too(tmp_path):
    path = tmp_path / "model.mlir"
    dsx.export(expert_checks.Routed(3), {"x": expert_checks.draw_tokens(9)}, path)
    for flags, waits in [([], [0, 0]), (["--ep=2"], [3, 1])]:
        command = [DSX_OPT, path, "--precision=bf16", "--target=cuda:sm_90", *flags]
        report = subprocess.check_output([*command, "--emit=report"], text=True)
        rows = re.findall(r"\n  (?:for|back)ward +\d+ +\S+ \w+ +(\d+)", report)
        assert list(map(int, rows)) == waits


@pytest.mark.parametrize("check", eager_checks.ON_DOUBLES)
def test_beside_eager_code(check):
    on_doubles(2, check)


@pytest.mark.full
@pytest.mark.parametrize(
    "case", method_checks.CHECKS, ids=lambda c: f"{c[1].__name__} {c[2]}"
)
def test_muon_codes_and_scans(case):
    on_doubles(*case)


@pytest.mark.full
@pytest.mark.parametrize(
    "case", safeguard_checks.CHECKS, ids=lambda c: f"{c[1].__name__} {c[2]}"
)
def test_reproducibility_anomalies_and_waits(case):
    on_doubles(*case)


@pytest.mark.parametrize("check", library_checks.CHECKS)
def test_for_other_libraries(check):
    on_doubles(2, check)


def _matrix():
    quick = {("llama", 3), ("resnet", 0)}
    for number, name in enumerate(models.MAIN):
        for zero in sorted({3, number % 3}):
            marks = () if (name, zero) in quick else pytest.mark.full
            yield pytest.param(name, zero, marks=marks)


@pytest.mark.parametrize(("name", "zero"), list(_matrix()))
def test_a_model_matches_eager(name, zero):
    report, _ = on_doubles(2, checks.check_training, name, {"zero": zero})
    assert "Device: gpu:1" in report
    assert "Transport of dp: nccl" in report


@pytest.mark.parametrize(
    ("name", "options"),
    [
        checks.SPLITS[0],
        *(pytest.param(*s, marks=pytest.mark.full) for s in checks.SPLITS[1:]),
    ],
    ids=str,
)
def test_a_split_model_matches_eager(name, options):
    report, _ = on_doubles(2, checks.check_training, name, options)
    assert f"Transport of {next(iter(options))}: nccl" in report


@pytest.mark.parametrize(
    "case",
    [
        checks.LOSSY[0],
        *(pytest.param(c, marks=pytest.mark.full) for c in checks.LOSSY[1:]),
    ],
    ids=str,
)
def test_compression_matches_the_cpu(case):
    on_doubles(2, checks.check_compression, *case)


@pytest.mark.parametrize(
    "case",
    [
        checks.REPLAYS[0],
        *(pytest.param(c, marks=pytest.mark.full) for c in checks.REPLAYS[1:]),
    ],
    ids=str,
)
def test_replayed_steps_match_eager(case):
    ranks, *arguments = case
    on_doubles(ranks, checks.check_graphs, *arguments)


def test_graphs_need_a_gpu():
    model = dsx.compile(torch.nn.Linear(2, 2), cuda_graphs=True)
    with pytest.raises(dsx.Error, match="cuda_graphs needs a model on a GPU"):
        model(torch.ones(2))


def test_offloading_to_pinned_memory_matches_eager():
    report, _ = on_doubles(2, checks.check_training, "decoder", checks.OFFLOAD)
    assert "host's memory: optimizer, parameters, activations" in report


@pytest.mark.full
def test_each_mesh_axis_has_a_communicator():
    options = {"zero": 3, "shard_size": 2}
    report = on_doubles(4, checks.check_training, "decoder", options)[0]
    assert "replica: nccl" in report
    assert "shard: nccl" in report


@pytest.mark.full
@pytest.mark.parametrize("split", [{"tp": 2}, {"sp": 2}])
def test_axes_on_streams_of_their_own(split):
    on_doubles(4, checks.check_training, "decoder", {"zero": 3, **split})


@pytest.mark.parametrize(
    ("check", "options"),
    [
        (checks.check_micro_batches, {"zero": 2}),
        *((dense_checks.check_accumulation, o) for o in dense_checks.LAYOUTS),
        (dense_checks.check_fp8_output_layer, 21),
        (expert_checks.check_experts, expert_checks.LAYOUTS[-1][1]),
        (checks.check_side_stream, {"zero": 3}),
        (checks.check_precision, {"zero": 1, "precision": "bf16"}),
        (checks.check_precision, {"zero": 3, "precision": "fp16"}),
        (checks.check_precision, {"pp": 2, "precision": "fp16"}),
    ],
)
def test_on_two_ranks(check, options):
    on_doubles(2, check, options)


@pytest.mark.parametrize(
    "schedule",
    [
        "zbv",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("gpipe", "1f1b", "interleaved", "zb")
        ),
    ],
)
def test_a_pipeline_with_zero3(schedule):
    options = {"pp": 2, "zero": 3, "schedule": schedule}
    on_doubles(4, checks.check_micro_batches, options)


@pytest.mark.full
def test_the_plain_loop_in_a_pipeline_with_tied_weights():
    report = on_doubles(3, checks.check_training, "gpt2", {"pp": 3})[0]
    assert "Transport of pp: nccl" in report


@pytest.mark.full
@pytest.mark.parametrize("split", [{"zero": 3}, {"pp": 2, "schedule": "zb"}])
def test_the_host_never_waits_within_a_step(split):
    options = {**split, "precision": "fp16"}
    on_doubles(2, checks.check_no_waiting, options, forbid_waiting)


def pass_different_values(device):
    model = checks.compile_on(device, Decoder(), pp=2)
    batches = [checks.move(make_batch(2, 5, get_rank()), device)]
    with pytest.raises(dsx.Error, match="different batches in an earlier call"):
        [dsx.forward_backward(model, batches).item() for _ in range(2)]


def test_stages_given_different_values_are_refused_at_the_next_call():
    on_doubles(2, pass_different_values)


def wait_on_purpose(device):
    x = torch.ones(2, device=device)
    for wait in (x.sum().item, x.cpu, x.nonzero, lambda: torch.ones(2).to(device)):
        with pytest.raises(AssertionError, match="has waited"), forbid_waiting():
            wait()


def test_the_doubles_see_the_host_wait():
    on_doubles(1, wait_on_purpose)


def drop_each_event_wait(device):
    doubles = get_doubles()
    model = checks.compile_on(device, torch.nn.Linear(8, 8, bias=False), zero=3)
    x = torch.ones(2, 8, device=device)

    def take_step():
        before = doubles.dsxCountEventWaits()
        model(x).sum().backward()
        model.weight.data.sub_(model.weight.grad)
        return doubles.dsxCountEventWaits() - before

    take_step()
    faults = []
    for number in range(take_step()):
        model.weight.data.mul_(0.5)
        doubles.dsxDropEventWait(ctypes.c_int64(doubles.dsxCountEventWaits() + number))
        take_step()
        faults.append(doubles.dsxTakeGpuFault())
    return faults


def test_a_step_fails_without_any_one_of_its_event_waits():
    for faults in on_doubles(2, drop_each_event_wait):
        assert len(faults) >= 4
        assert all(b"race between" in fault for fault in faults), faults


def share_a_gpu(_):
    device = torch.device("gpu", 0)
    with pytest.raises(dsx.Error, match=r"ranks \[0, 1\] share GPUs"):
        checks.compile_on(device, Decoder(), transport="nccl")
    with pytest.warns(UserWarning, match="cuda:.LOCAL_RANK"):
        return checks.check_training(device, "decoder", {"zero": 3})


def test_ranks_that_share_a_gpu_go_through_the_host():
    assert "dp: shm, through the host" in on_doubles(2, share_a_gpu)[0]


def run_on_one_gpu(_, variables, check):
    os.environ.update({k: v.format(rank=get_rank()) for k, v in variables.items()})
    check(torch.device("gpu", 0))


def test_gpu_check_has_nccl_share_a_gpu_or_says_that_it_cannot(capsys, monkeypatch):
    def run(variables, check):
        on_doubles(2, run_on_one_gpu, variables, check)

    assert "NCCL_MULTI_RANK_GPU_ENABLE" in find_sharing(run)
    assert "over real NCCL" in capsys.readouterr().out
    # The double knows of one host only, and refuses.
    monkeypatch.setattr("report.SHARINGS", SHARINGS[1:])
    assert find_sharing(run) == {}
    lines = capsys.readouterr().out.splitlines()
    assert "invalid usage" in lines[0]
    assert "through the host" in lines[1]


def misplace(device):
    split = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2).to(device))
    with pytest.raises(dsx.Error, match="Put all of it on this rank's device"):
        dsx.compile(split)
    with pytest.raises(dsx.Error, match=r"their models on \['cpu', 'gpu'\]"):
        dsx.compile(split[get_rank()])
    for parameter in split.parameters():
        parameter.grad = torch.ones_like(parameter)
    with pytest.raises(dsx.Error, match="an optimizer of their own"):
        dsx.optim.SGD(split.parameters()).step()
    get_doubles().dsxSetComputeCapability(70 if get_rank() else 80)
    old = torch.device("gpu", 7)
    with pytest.raises(dsx.Error, match=r"capability 7\.0, and dsx needs 8\.0"):
        dsx.compile(split[0].to(old))


def test_a_misplaced_model_is_refused_on_all_ranks():
    on_doubles(2, misplace)


def fail_in_a_step(device, how):
    model = checks.compile_on(device, Decoder(layers=1), zero=3, timeout=60)
    batch = make_batch(2, 5, 0)
    checks.compute_loss(model, batch).item()
    if get_rank() == 1 and how == "network":
        get_doubles().dsxBreakNetwork(device.index)
    elif get_rank() == 1:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    message = "network error" if how == "network" else "rank 1 has exited"
    with pytest.raises(dsx.Error, match=f"failed on rank {get_rank()}: .*{message}"):
        [checks.compute_loss(model, batch).item() for _ in range(2)]
    if how == "network":
        checks.check_micro_batches(device, {"zero": 3})


@pytest.mark.parametrize("how", ["network", "death"])
def test_a_failure_raises_and_a_later_model_connects_anew(how):
    on_doubles(2, fail_in_a_step, how, may_die=[1] if how == "death" else [])


@pytest.mark.full
def test_a_timeout_frees_all_streams():
    on_doubles(2, checks.check_abort)


_UNFINISHED_SCRIPT = """
import torch, checks, test_doubles
device = test_doubles.install()
model = checks.compile_on(device, torch.nn.Linear(8, 8), zero=3)
model(torch.ones(2, 8, device=device)).sum().backward()
"""


@pytest.mark.full
def test_ranks_exit_cleanly_with_work_queued():
    ranks = launch_script(2, _UNFINISHED_SCRIPT, PYTHONPATH=os.pathsep.join(sys.path))
    assert [rank.returncode for rank in ranks] == [0, 0]


_CRASHING_SCRIPT = """
import torch, checks, test_doubles
from dsx.model.engine import get_engine
device = test_doubles.install()
model = checks.compile_on(device, checks.Decoder(), pp=2, timeout=1000)
model(**checks.move(checks.make_batch(2, 5, 0), device)).item()
ranks, room = get_engine(model, "").ranks, torch.ones(2, device=device)
ranks.mesh.start_messages(False, [1 - ranks.index], [room], "what never comes")
raise ValueError("bad batch")
"""


@pytest.mark.full
def test_a_rank_that_crashes_does_not_wait_for_its_queued_work():
    ranks = launch_script(2, _CRASHING_SCRIPT, PYTHONPATH=os.pathsep.join(sys.path))
    assert [rank.returncode for rank in ranks] == [1, 1]
    assert all("ValueError: bad batch" in rank.stderr for rank in ranks)
