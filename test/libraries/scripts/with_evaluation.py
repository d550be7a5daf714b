"""A Trainer that evaluates, stops early, goes back to its best model, and predicts."""

from common import (
    draw_text,
    list_arguments,
    make_llama,
    make_tokenizer,
    parse_for_trainer,
    write_log,
)
from safetensors.torch import load_file
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments

flags = parse_for_trainer()
tokenizer, log = make_tokenizer(), {}
rows = [dict(tokenizer(draw_text(n)), label=n % 3) for n in range(64)]


def measure(found):
    return {"rows": len(found.label_ids), "first": float(found.predictions[:, 0].sum())}


for only_model in (False, True):
    folder = flags.folder / str(only_model)
    own = {"output_dir": folder, "eval_strategy": "steps", "eval_steps": 1}
    own |= {"save_steps": 1, "save_total_limit": 1, "save_only_model": only_model}
    # The weights soon get worse.
    own |= {"load_best_model_at_end": True, "learning_rate": 1.0, "eval_on_start": True}
    own["per_device_eval_batch_size"] = 4 // flags.data_ranks
    trainer = Trainer(
        make_llama(0, "LlamaForSequenceClassification", num_labels=3),
        TrainingArguments(**list_arguments(flags) | own),
        train_dataset=rows[7:],
        eval_dataset=rows[:7],
        processing_class=tokenizer,
        compute_metrics=measure,
        callbacks=[EarlyStoppingCallback(2)],
    )
    trainer.train()
    found = {
        f"{key} {entry['step']}": entry[key]
        for entry in trainer.state.log_history
        for key in ("loss", "eval_loss", "eval_rows", "eval_first")
        if key in entry
    }
    found |= {"last": trainer.state.global_step, "best": trainer.state.best_global_step}
    found["evaluated"] = trainer.evaluate()["eval_loss"]
    found |= dict(enumerate(trainer.predict(rows[:5]).predictions.flatten().tolist()))
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    saved = load_file(folder / "model.safetensors").values()
    found["saved"] = sum(each.square().sum().item() for each in saved)
    log |= {f"{only_model} {key}": value for key, value in found.items()}
write_log(flags.folder, log)
