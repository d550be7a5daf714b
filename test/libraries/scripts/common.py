"""What the scripts share: their flags, their log, and a small language model."""

import argparse
import json
import os
import random
from pathlib import Path

STEPS, SAVED = 6, 3
WORDS = 2100


def parse(*switches, **options):
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    for name in ("resume", *switches):
        parser.add_argument(f"--{name}", action="store_true")
    for name, default in options.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    flags = parser.parse_args()
    flags.folder.mkdir(parents=True, exist_ok=True)
    return flags


def let_accelerate_shard_cpus():
    """It shards only where it finds GPUs. A test's stock run asks for this."""
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        import accelerate

        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        found = "gloo", accelerate.DistributedType.MULTI_GPU
        accelerate.PartialState._prepare_backend = lambda *_: found


def write_log(folder, log):
    if os.environ["RANK"] == "0":
        (folder / "log.json").write_text(json.dumps(log))


def write_history(folder, trainer, *keys):
    entries = (each for each in trainer.state.log_history if "loss" in each)
    keys = "loss", "grad_norm", *keys
    write_log(folder, {f"{k} {e['step']}": e[k] for e in entries for k in keys})


def draw_text(seed, least=2, most=20):
    draws = random.Random(seed)
    count = draws.randint(least, most)
    return " ".join(f"w{draws.randrange(3, WORDS)}" for _ in range(count))


def make_tokenizer(**settings):
    import tokenizers
    import transformers

    words = {f"w{number}": number for number in range(3, WORDS)}
    words |= {"<pad>": 0, "<end>": 1, "<unknown>": 2}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unknown>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", **settings
    )


def make_llama(seed=0, kind="LlamaForCausalLM", **settings):
    import transformers

    transformers.set_seed(seed)
    build = getattr(transformers, kind)
    config = build.config_class(
        vocab_size=WORDS,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        pad_token_id=0,
        eos_token_id=1,
        **settings,
    )
    return build(config)


def list_arguments(flags, rows=4):
    """For a Trainer, with `rows` in a micro-batch over all ranks. SGD shows a wrong
    scale, which Adam would hide."""
    return {
        "output_dir": str(flags.folder),
        "per_device_train_batch_size": rows // flags.data_ranks,
        "gradient_accumulation_steps": flags.accumulation,
        "max_steps": flags.steps,
        "save_steps": SAVED,
        "logging_steps": 1,
        "optim": "sgd",
        "learning_rate": 0.2,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
    }


def parse_for_trainer(*switches, **options):
    return parse(*switches, data_ranks=2, steps=STEPS, accumulation=2, **options)


def train(trainer, flags, *keys):
    trainer.train(str(flags.folder / f"checkpoint-{SAVED}") if flags.resume else None)
    if trainer.is_world_process_zero() or trainer.args.fsdp or trainer.args.deepspeed:
        trainer.save_model(str(flags.folder / "final"))
    write_history(flags.folder, trainer, *keys)
