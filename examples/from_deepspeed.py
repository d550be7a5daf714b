"""A DeepSpeed script of which only the import has changed. It resumes if run again.

torchrun --standalone --nproc-per-node 2 from_deepspeed.py \\
    --deepspeed_config deepspeed_config.json
"""

import argparse

import torch

import dsx as deepspeed

parser = argparse.ArgumentParser(description="Train as a DeepSpeed file says.")
parser.add_argument("--epochs", type=int, default=4)
args = deepspeed.add_config_arguments(parser).parse_args()

torch.manual_seed(0)
points = torch.randn(1024, 16)
dataset = torch.utils.data.TensorDataset(points, points[:, :4].argmax(1))
model = torch.nn.Sequential(
    torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4)
)
engine, _, loader, _ = deepspeed.initialize(
    args=args, model=model, model_parameters=model.parameters(), training_data=dataset
)
_, saved = engine.load_checkpoint("checkpoints")

for epoch in range(saved["epochs"] if saved else 0, args.epochs):
    loader.data_sampler.set_epoch(epoch)
    for inputs, labels in loader:
        logits = engine(inputs.to(engine.device))
        loss = torch.nn.functional.cross_entropy(logits, labels.to(engine.device))
        engine.backward(loss)
        engine.step()
    engine.save_checkpoint("checkpoints", client_state={"epochs": epoch + 1})
    if engine.global_rank == 0:
        print(f"epoch {epoch + 1}: loss {loss.item():.5f}")
