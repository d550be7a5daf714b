"""The example script and files, run as a user would."""

import functools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers

import dsx
from dsx.native.compiler import DSX_OPT, compile_module

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def make_torchrun(ranks):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [*torchrun, f"--nproc-per-node={ranks}"]


def run_script(script, folder, *arguments, ranks=2, **environment):
    return subprocess.run(
        [*make_torchrun(ranks), script, *arguments],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )


run_finetune = functools.partial(run_script, EXAMPLES / "finetune.py")


def read_losses(run):
    assert run.returncode == 0, run.stderr
    found = re.search(r"Mean loss: (\S+) over the first \d+ steps, (\S+) ", run.stdout)
    return float(found[1]), float(found[2])


@pytest.mark.full
def test_finetune_trains_from_scratch_without_a_hub(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox. " * 99, encoding="utf-16")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    run = run_finetune(tmp_path, "--text=text.txt", "--steps=24", **offline)
    first, last = read_losses(run)
    assert last < first / 2
    assert "No model hub in reach" in run.stdout
    dump = Path(re.search(r"Partitioned IR: (.*)", run.stdout)[1])
    assert "dsx.reduce_scatter" in dump.read_text()

    # Each dump goes on to the same program as the model itself.
    listings = {
        subprocess.check_output([DSX_OPT, "--zero3", "--emit=listing", path])
        for path in dump.parent.glob("0[0-7]-*.mlir")
    }
    assert len(listings) == 1


@pytest.mark.full
def test_finetune_follows_eager_on_the_pretrained_model(tmp_path):
    """With dropout off, so that the two see the same network."""
    name = "distilbert/distilgpt2"
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, **no_dropout
    ).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    found = read_losses(
        run_finetune(tmp_path, "--model=model", "--steps=16", "--rows=1")
    )

    windows = torch.tensor(tokenizer.encode("\n".join(topics.values()))).unfold(
        0, 128, 1
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    samplers = [torch.Generator().manual_seed(rank) for rank in range(2)]
    losses = []
    for _ in range(16):
        for sampler in reversed(samplers):
            batch = windows[torch.randint(len(windows), (1,), generator=sampler)]
            loss = model(input_ids=batch, labels=batch).loss
            (loss / 2).backward()
        losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert found == pytest.approx((sum(losses[:2]) / 2, sum(losses[-2:]) / 2), abs=2e-3)


@pytest.mark.full
def test_finetune_in_16_bits_tracks_fp32(tmp_path):
    def train(*arguments):
        return read_losses(run_finetune(tmp_path, "--steps=16", "--rows=1", *arguments))

    expected = train()
    for precision in ("bf16", "fp16"):
        assert train(f"--precision={precision}") == pytest.approx(expected, rel=0.02)


def read_steps(output):
    return {int(n): float(x) for n, x in re.findall(r"step (\d+): loss (\S+)", output)}


def kill_a_rank(job):
    tasks = Path(f"/proc/{job.pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    os.kill(children[-1], signal.SIGKILL)


@pytest.mark.full
def test_the_resuming_example_survives_a_kill_and_a_change_of_size(tmp_path):
    script, arguments = EXAMPLES / "resume.py", ["--steps=60", "--every=4"]
    unbroken = run_script(script, tmp_path, *arguments, "--checkpoint=whole", ranks=1)
    expected = read_steps(unbroken.stdout)
    assert len(expected) == 60, unbroken.stderr

    # The second kill ends the job, which has no restart left.
    command = [*make_torchrun(2), "--max-restarts=1", script, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    output, kills = "", ["step 13:", "step 29:"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
    ) as job:
        for line in job.stdout:
            output += line
            if kills and line.startswith(kills[0]):
                kills.pop(0)
                kill_a_rank(job)
    assert not kills
    output += run_script(script, tmp_path, *arguments, ranks=3).stdout
    assert re.findall(r"Resuming after step \d+ on (\d)", output) == ["2", "3"]
    assert read_steps(output) == pytest.approx(expected, abs=1e-3)


@pytest.mark.full
def test_the_hook_example_learns(tmp_path):
    run = run_script(EXAMPLES / "top_k.py", tmp_path)
    assert run.returncode == 0, run.stderr
    first, *_, last = map(float, re.findall(r"loss (\S+)", run.stdout))
    assert last < first / 100


@pytest.mark.full
def test_lossy_training_ends_near_the_exact_loss(tmp_path):
    """The script has the bounds."""
    run = run_script(ROOT / "bench" / "convergence.py", tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "| OneBitLamb |" in run.stdout


def test_the_example_ir_is_what_its_script_writes(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "model.py"], cwd=tmp_path, check=True)
    assert (tmp_path / "model.mlir").read_text() == (
        EXAMPLES / "model.mlir"
    ).read_text()


@pytest.mark.parametrize(
    ("page", "flags"),
    [("docs/ir.md", []), ("README.md", ["--pp=4"]), ("docs/pipeline.md", ["--pp=4"])],
)
def test_the_docs_quote_real_ir(page, flags):
    source = EXAMPLES / "model.mlir"
    printed = subprocess.check_output([DSX_OPT, "--zero3", *flags, source], text=True)
    real = printed + source.read_text()
    blocks = re.findall(r"```mlir\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    for line in "".join(blocks).splitlines():
        for part in line.split("..."):
            assert part.strip() in real


@pytest.mark.parametrize(
    ("file", "ep"),
    [("model-1.mlir", 1), ("model-1-experts.mlir", 2), ("model-1-scans.mlir", 1)],
)
def test_a_model_file_of_format_1_still_compiles(file, ep):
    text = (ROOT / "test" / "formats" / file).read_text()
    program = compile_module(text, f'{{"zero": 3, "dp": 4, "ep": {ep}}}')
    names = set(re.findall(r'dsx\.parameter @"?([\w.]+)"? :', text))
    assert program.functions["backward"].gradients == names


def test_a_model_file_of_a_later_format_is_refused():
    with pytest.raises(dsx.Error, match="model format 2"):
        compile_module("module attributes {dsx.format = 2} {}", '{"dp": 1}')


def read_output(script, folder, *arguments, ranks=2):
    run = run_script(EXAMPLES / script, folder, *arguments, ranks=ranks)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.mark.full
def test_same_bits_prints_one_checksum(tmp_path):
    layouts = {1: [], 3: ["--zero=3"], 4: ["--zero=1", "--pp=2"]}
    (printed,) = {
        read_output("same_bits.py", tmp_path, *flags, ranks=ranks)
        for ranks, flags in layouts.items()
    }
    assert re.fullmatch(r"Checksum of the weights: \w{16}\n", printed)


@pytest.mark.full
def test_first_nan_names_the_sample_and_goes_on(tmp_path):
    printed = read_output("first_nan.py", tmp_path)
    assert "in the forward of `1`, on rank 1, in micro-batch 2, row 5" in printed
    assert "`return x / x.abs().sum(-1, keepdim=True)`" in printed
    assert re.search(r"^step 4: loss 0\.\d+$", printed, re.M)
    command = re.search(r"dsx (replay \S+)", printed)[1].split()
    again = subprocess.check_output([sys.executable, "-m", "dsx", *command], text=True)
    assert again.endswith("The fault repeats on cpu.\n")


@pytest.mark.full
def test_slow_rank_names_the_last(tmp_path):
    assert "; rank 1 works 1." in read_output("slow_rank.py", tmp_path).splitlines()[-1]
