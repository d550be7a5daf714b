"""`dsx plan` and `dsx calibrate`, from the shell."""

import contextlib
import html.parser
import io
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import dsx
import models
from dsx.capture import capture
from dsx.cli import main
from dsx.execution.deferral import Deferral
from dsx.options import parse_options
from dsx.planning import planner_client
from planning import EXAMPLE, build_llama, configure_llama, draw_batch


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main(["plan", *map(str, arguments)])
    return out.getvalue()


def plan(*arguments):
    return json.loads(run(*arguments, "--json"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its folder, which also holds model.mlir."""
    folder = tmp_path_factory.mktemp("llama")
    configure_llama(hidden=2048, layers=6, mlp=5632, heads=16).save_pretrained(folder)
    main(["export", str(folder), "-o", str(folder / "model.mlir")])
    return folder


def test_prints_layouts_with_a_line_to_paste(llama):
    text = run(llama, "--cluster=16xh100", "--tokens=1024", "--global-batch=64")
    assert "64 rows of 1,024 tokens a step, on 16 x h100" in text
    lines = re.findall(r"^\d\. (dsx\.compile\(.*\))$", text, re.M)
    assert len(set(lines)) == len(lines) >= 3
    for word in ("tokens/s", "MFU", "optimizer", "activations", "traffic"):
        assert text.count(word) >= len(lines)
    for line in lines:
        keywords = eval(line.replace("dsx.compile(model", "dict(()"))
        assert parse_options(keywords, 16).precision == "bf16"


def test_a_folder_and_its_export_get_one_plan(llama):
    flags = ("--cluster=8xa100", "--zero=1", "--tp=2", "--pp=2", "--global-batch=16")
    (first,), (second,) = (
        plan(model, *flags)["layouts"] for model in (llama, llama / "model.mlir")
    )
    assert first["line"] == 'dsx.compile(model, zero=1, pp=2, tp=2, precision="bf16")'
    assert first["step_time"] == pytest.approx(second["step_time"], rel=0.01)
    assert first["memory"] == pytest.approx(second["memory"], rel=0.01)
    assert sum(first["time"].values()) == pytest.approx(first["step_time"])
    assert first["traffic"].keys() == {"dp", "tp", "pp"}


def test_it_counts_the_state_of_the_job(llama):
    def find_memory(model, *flags):
        found = plan(model, "--cluster=8xh100", "--zero=3", *flags)
        return found["layouts"][0]["memory"], found["layouts"][0]["line"]

    exported = llama / "model.mlir"
    adamw, _ = find_memory(exported)
    for name, least, most in (
        ("adamw_8bit", 0.25, 0.26),
        ("sgd", 0.5, 0.5),
        ("muon", 0.5001, 0.75),
        ("adafactor", 0, 0.01),
    ):
        memory, _ = find_memory(exported, f"--optimizer={name}")
        assert least <= memory["optimizer"] / adamw["optimizer"] <= most
    assert find_memory(exported, "--reference-model")[0]["weights"] > (
        1.5 * adamw["weights"]
    )
    lora, _ = find_memory(llama, "--lora=8")
    assert lora["optimizer"] < 0.05 * adamw["optimizer"]
    qlora, line = find_memory(llama, "--lora=8", "--frozen-weights=nf4")
    assert qlora["weights"] < 0.4 * lora["weights"]
    assert 'frozen_weights="nf4"' in line


def test_the_simplest_of_close_layouts_comes_first(llama):
    flags = (llama / "model.mlir", "--cluster=16xh100", "--global-batch=64")
    layouts = plan(*flags)["layouts"]
    fastest = min(layout["step_time"] for layout in layouts)
    is_close = [layout["step_time"] <= 1.05 * fastest for layout in layouts]
    assert is_close == [layout["close_to_fastest"] for layout in layouts]
    assert is_close == sorted(is_close, reverse=True)
    axes = [len({"pp", "tp", "sp"} & layout["options"].keys()) for layout in layouts]
    assert sum(is_close) > 1
    assert axes[0] == min(axes[: sum(is_close)])
    assert "within 5% of the fastest" in run(*flags)


def test_flops_are_those_of_eager_products_and_of_causal_attention(tmp_path):
    model, batch = build_llama(), draw_batch(0, rows=3)
    with FlopCounterMode(display=False) as counter:
        model(**batch).loss.backward()
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    attention = 5 * 7 * 3 * 24 * 24 * 64
    dsx.export(model, batch, tmp_path / "model.mlir")
    flags = ("--cluster=1xh100", "--zero=0", "--tokens=24", "--global-batch=3")
    found = plan(tmp_path / "model.mlir", *flags)
    assert found["flops"] == pytest.approx(products + attention, rel=1e-3)


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    ranks=st.sampled_from([1, 2, 6, 8, 24, 64]),
    batch=st.integers(64, 300),
    kept=st.sampled_from([{}, {"zero": 0}, {"zero": 3}, {"pp": 1}, {"tp": 1}]),
    budget=st.sampled_from([1 << 20, 1 << 30]),
)
def test_layouts_fit_and_keep_what_is_given(ranks, batch, kept, budget):
    flags = [f"--{name}={value}" for name, value in kept.items()]
    flags += [f"--cluster={ranks}xh100", f"--global-batch={batch}", "--precision=fp32"]
    layouts = plan(EXAMPLE, *flags, f"--memory-budget={budget}", "--auto")["layouts"]
    assert layouts[0]["close_to_fastest"]
    times = [each["step_time"] for each in layouts if not each["close_to_fastest"]]
    assert times == sorted(times)
    for layout in layouts:
        options = parse_options(layout["options"], ranks)
        assert {name: getattr(options, name) for name in kept} == kept
        assert layout["options"].keys().isdisjoint({"precision", "fp8_comm"})
        assert math.prod(size for _, size in layout["mesh"]) == ranks
        assert options.dp * layout["micro_batches"] * layout["micro_batch"] >= batch
        assert layout["memory"]["total"] <= budget


def test_recomputes_only_when_memory_is_short(llama):
    def find_best(*flags):
        mesh = ("--cluster=1xh100", "--tokens=16384", "--global-batch=1", "--auto")
        return plan(llama / "model.mlir", *mesh, *flags)["layouts"][0]

    free = find_best()
    budget = free["memory"]["total"] - free["memory"]["activations"] // 2
    tight = find_best(f"--memory-budget={budget}")
    assert free["recomputed_flops"] == 0 < tight["recomputed_flops"]
    assert tight["memory"]["total"] <= budget
    assert tight["step_time"] > free["step_time"]


def test_a_layout_that_just_fits_is_found(tmp_path):
    configure_llama(layers=2, words=8000).save_pretrained(tmp_path)
    flags = (tmp_path, "--cluster=2xh100", "--tokens=64")
    (given,) = plan(*flags, "--zero=3")["layouts"]
    best = plan(*flags, f"--memory-budget={given['memory']['total']}")["layouts"][0]
    assert best["step_time"] <= 1.01 * given["step_time"]


@pytest.mark.full
def test_what_is_said_to_fit_does(llama, tmp_path):
    def try_with(ranks, budget):
        (tmp_path / "small.yaml").write_text(f"base: h100\nmemory: {budget}")
        flags = [f"--cluster={ranks}x{tmp_path / 'small.yaml'}", "--global-batch=8"]
        return plan(llama / "model.mlir", *flags)["layouts"]

    with pytest.raises(SystemExit, match="no layout fits in 1 GiB") as refusal:
        try_with(2, "1GiB")
    advice = str(refusal.value).partition("should: ")[2]
    assert try_with(int(re.search(r"(\d+) ranks(;|$)", advice)[1]), "1GiB")
    assert try_with(2, re.search(r"([\d.]+ .iB) for each rank", advice)[1])


def test_a_given_layout_is_judged_even_if_it_does_not_fit(llama):
    flags = ("--cluster=1xh100", "--zero=0", "--tokens=262144")
    text = run(llama / "model.mlir", *flags)
    assert "1. dsx.compile(" in text
    assert "It does not fit in 74 GiB" in text
    flags = (EXAMPLE, "--cluster=2xh100", "--zero=3")
    assert "It does not fit" in run(*flags, "--memory-budget=1KB")
    assert "offloads optimizer" in run(*flags, "--memory-budget=500KiB")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "mixtral" else pytest.mark.full)
        for name in (*models.MAIN, *models.OTHERS, *models.MOE)
    ],
)
def test_plans_each_kind_of_model(name, tmp_path):
    model = models.build(name)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    flags = ["--ep=2"] * (name in models.MOE)
    found = plan(tmp_path, "--cluster=4xh100", "--global-batch=16", "--auto", *flags)
    assert found["parameters"] == sum(p.numel() for p in model.parameters())
    assert all(0 < layout["utilisation"] < 1 for layout in found["layouts"])
    assert ("ep" in found["layouts"][0]["traffic"]) == (name in models.MOE)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cluster=0xh100"], "must have 1 to"),
        (["--cluster=12xh100"], "do not fill hosts of 8"),
        (["--cluster=h100", "--zero=4"], "not a ZeRO stage"),
        (["--cluster=h100", "--dp=2"], "does not fit the 8 ranks"),
        (["--cluster=h100", "--schedule=zb"], "no effect without a pipeline"),
        (["--cluster=h100", "--zero=0", "--global-batch=4"], "use a larger batch"),
        (["--cluster=1xh100", "--global-batch=2", "--micro-batch=8"], "is more than"),
        (["--cluster=h100", "--ep=2"], "expert"),
        (["--cluster=a100", "--fp8-matmul"], "needs a GPU with fp8"),
        (["--cluster=h100", "--html=/nowhere/plan.html"], "does not exist"),
    ],
)
def test_bad_request(flags, message):
    with pytest.raises(SystemExit, match=message):
        run(EXAMPLE, *flags)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_escapes_names(tmp_path):
    name = '</pre></title><script src="x">&amp;<img onerror=f()>'
    model = torch.nn.Sequential()
    for number in range(4):
        model.add_module(f"{name}{number}", torch.nn.Linear(8, 8))
    source, path = tmp_path / "<b>.mlir", tmp_path / "plan.html"
    dsx.export(model, {"input": torch.ones(4, 8)}, source)
    run(source, "--cluster=4xh100", "--zero=3", "--pp=2", f"--html={path}")
    page = Page(path.read_text())
    assert page.tags.isdisjoint({"script", "img", "link", "b"})
    assert page.attributes.isdisjoint({"src", "href", "onerror"})
    for part in (name, "<b>.mlir", "ranks 2-3", "all_gather", "00-model", "11-fuse"):
        assert part in page.text
    assert path.read_text().count("<svg") == 5


@pytest.mark.full
def test_calibrates_two_ranks_from_the_shell(tmp_path):
    command = [sys.executable, "-m", "dsx", "calibrate", "--ranks=2", "--device=cpu"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    found = plan(EXAMPLE, f"--cluster={tmp_path / 'cluster.yaml'}")
    assert found["cluster"]["ranks"] == 2
    assert found["layouts"]
    again = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "cluster.yaml exists" in again.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("sizes", "ranks", "batch"),
    [
        ((8192, 80, 28672, 64), 512, 512),
        ((16384, 126, 53248, 128), 16384, 2048),
    ],
)
def test_large_plans_take_little_memory(tmp_path, sizes, ranks, batch):
    configure_llama(*sizes, 128256, num_key_value_heads=8).save_pretrained(tmp_path)
    # The peak of the command and that of its dsx-opt, as if they coincided.
    script = (
        "import resource as r, sys; from dsx.cli import main; main(sys.argv[1:]); "
        "from budgets import read_status; "
        "print(read_status('VmHWM') + 1024 * r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", script, "plan", tmp_path, "--tokens=8192"]
    command += [f"--cluster={ranks}xh100", f"--global-batch={batch}"]
    text = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert "1. dsx.compile(" in text
    assert ranks > 512 or int(text.split()[-1]) < 2e9


@pytest.mark.full
def test_published_runs_are_predicted(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    import published

    errors = published.report()
    assert median(errors) < 0.08
    assert max(errors) < 0.25


def test_the_length_of_documents_and_a_window_count_in_a_plan(tmp_path):
    def time_attention(*flags, **settings):
        config = transformers.MistralConfig(num_hidden_layers=2, **settings)
        config.save_pretrained(tmp_path)
        layout = ["--cluster", "1xh100", "--tokens", 8192, "--zero", 0]
        return plan(tmp_path, *layout, *flags)["layouts"][0]["time"]["attention"]

    whole = time_attention(sliding_window=None)
    assert time_attention("--document-length", 1024, sliding_window=None) < whole / 4
    assert time_attention(sliding_window=512) < whole / 4


def test_llama_3_8b_plans_under_a_gigabyte_for_its_logits():
    """That is what grows with both the vocabulary and the tokens, in the plain loop."""

    def plan_growth(words):
        config = transformers.LlamaConfig(
            intermediate_size=14336,
            num_hidden_layers=1,
            num_key_value_heads=8,
            vocab_size=words,
            use_cache=False,
        )
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)
            tokens = torch.zeros(2, 8192, dtype=torch.int64)
        graph = capture(model, {"input_ids": tokens, "labels": tokens})
        options = {"zero": 3, "precision": "bf16", "cotangents": {"indices": [0]}}
        options["defer_logits"] = Deferral(graph.module).pays([1, 8192])
        plans = (
            planner_client.ask(graph.mlir(), "8xh100", options, False, tokens=count)
            for count in (8192, 16)
        )
        long, short = (each["layouts"][0]["memory"] for each in plans)
        return long["total"] - short["total"], long["activations"]

    (large, saved), (small, little) = plan_growth(128256), plan_growth(100)
    assert large - small < 1e9
    # A chunk is saved, and the backward holds one more and its gradient.
    assert 0 < 3 * (saved - little) < 1e9
