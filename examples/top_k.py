"""A communication algorithm of your own: each rank sends only its largest gradients.

torchrun --standalone --nproc-per-node 2 top_k.py
"""

import torch
import torch.distributed as dist

import dsx

unsent: dict[int, torch.Tensor] = {}


def send_largest(bucket: dsx.GradientBucket) -> torch.Tensor:
    """Sends 5% of the elements, and keeps the others for later steps."""
    own = unsent[bucket.index] = bucket.gradients + unsent.get(bucket.index, 0)
    places = own.abs().topk(max(1, len(own) // 20)).indices
    values = own[places]
    own[places] = 0
    ranks = dist.get_world_size(bucket.group)
    all_places, all_values = places.repeat(ranks), values.repeat(ranks)
    dist.all_gather_into_tensor(all_places, places, bucket.group)
    dist.all_gather_into_tensor(all_values, values, bucket.group)
    return torch.zeros_like(own).index_add_(0, all_places, all_values / ranks)


torch.manual_seed(0)
teacher = torch.nn.Linear(64, 8)
model = dsx.compile(torch.nn.Linear(64, 8), comm_hook=send_largest)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rank, _ = dsx.data_shard(model)
torch.manual_seed(rank)

for step in range(201):
    x = torch.randn(32, 64)
    loss = torch.nn.functional.mse_loss(model(x), teacher(x).detach())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and step % 50 == 0:
        print(f"step {step}: loss {loss.item():.5f}")
