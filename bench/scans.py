"""Times a step of recurrent models at 1,024 tokens, under dsx and in eager PyTorch.

One process with one thread. The two take single steps in turn.
"""

import copy
import sys
import time
from statistics import median, quantiles

import torch

from systems import fused_adamw, plain_loop, start_dsx
from variants import LOSS_TOLERANCE, WARM_UP_STEPS
from workloads import RECURRENT

TURNS = 7


def main() -> None:
    torch.set_num_threads(1)
    print("| Model | dsx, s | Eager, s | Eager / dsx | Its quartiles |")
    print("|---|---|---|---|---|")
    for name in sys.argv[1:] or RECURRENT:
        model = RECURRENT[name].build()
        steps = [start_dsx(copy.deepcopy(model), False)]
        steps.append(plain_loop(model, fused_adamw(model), clip=True))
        times: list[list[float]] = [[], []]
        for number in range(WARM_UP_STEPS + TURNS):
            batch, losses = RECURRENT[name].batch(model, number, 0), []
            for step, own in zip(steps, times, strict=True):
                start = time.perf_counter()
                losses.append(step(batch).item())
                own.append(time.perf_counter() - start)
            if abs(losses[0] / losses[1] - 1) > LOSS_TOLERANCE:
                sys.exit(f"The losses of {name} differ: {losses}")
        ours, eager = (own[WARM_UP_STEPS:] for own in times)
        ratios = [b / a for a, b in zip(ours, eager, strict=True)]
        low, _, high = quantiles(ratios, method="inclusive")
        print(
            f"| {name} | {median(ours):.3f} | {median(eager):.3f} "
            f"| {median(eager) / median(ours):.2f} | {low:.2f} to {high:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
