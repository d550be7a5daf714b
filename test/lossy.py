"""Plain references for the codecs and for the optimizers that use them.

Each function takes all ranks' tensors, and shares nothing with dsx.
"""

import math
import os

import torch
from torch import nn

FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
LARGEST = {"e4m3": 448, "e5m2": 57344, "int8": 127, "int4": 7}


class Probe(nn.Module):
    """Its gradients are its arguments. It also returns the weights as it sees them."""

    def __init__(self, *shapes, dtype=torch.float32):
        super().__init__()
        seeded = torch.Generator().manual_seed(0)
        self.weights = nn.ParameterList(
            torch.randn(shape, generator=seeded, dtype=dtype) for shape in shapes
        )

    def forward(self, gradients):
        pairs = zip(self.weights, gradients, strict=True)
        seen = [weight.detach() * 1 for weight in self.weights]
        return sum((weight * gradient).sum() for weight, gradient in pairs), seen


def pretend_hosts(ranks_in_each):
    """Before dsx.compile, as torchrun would on several hosts."""
    os.environ["LOCAL_WORLD_SIZE"] = str(ranks_in_each)
    os.environ["LOCAL_RANK"] = str(int(os.environ["RANK"]) % ranks_in_each)


def pad(flat, multiple):
    return nn.functional.pad(flat, (0, -len(flat) % multiple))


def choose_width(codec, length):
    widest, unit = {"int4": (64, 8), "sign": (256, 32)}.get(codec, (256, 4))
    blocks = max(1, math.ceil(length / widest))
    return max(1, math.ceil(length / blocks / unit)) * unit


def round_scaled(codec, values, greatest):
    """The codes as floats, and their scale."""
    scale = (greatest / LARGEST[codec]).clamp(min=2**-126)
    codes = (values * (1 / scale)).clamp(-LARGEST[codec], LARGEST[codec])
    codes = codes.to(FP8[codec]).float() if codec in FP8 else (codes + 0.5).floor()
    return codes, scale


def round_trip(codec, flat, width=None):
    width = width or choose_width(codec, len(flat))
    blocks = pad(flat, width).view(-1, width)
    if codec == "sign":
        scale = blocks.square().mean(1, keepdim=True).sqrt()
        decoded = torch.where(blocks >= 0, scale, -scale)
    else:
        decoded = torch.mul(*round_scaled(codec, blocks, blocks.abs().amax(1, True)))
    return decoded.flatten()[: len(flat)]


class Wire:
    """Collectives under one codec. For "loco" it remembers each sender's errors."""

    def __init__(self, codec):
        self.codec = codec
        self._errors = {}

    def send(self, flat, *sender):
        if self.codec != "loco":
            return round_trip(self.codec, flat)
        width = choose_width("int4", len(flat))
        error = self._errors.get(sender, 0)
        meant = pad(flat, width) + error
        sent = round_trip("int4", meant, width)
        self._errors[sender] = (error * 0.8 + (meant - sent) * 0.2).bfloat16().float()
        return sent[: len(flat)]

    def scatter(self, terms, key):
        parts = [term.view(len(terms), -1) for term in terms]
        return [
            sum(self.send(part[to], key, rank, to) for rank, part in enumerate(parts))
            for to in range(len(terms))
        ]

    def gather(self, slices, key):
        return torch.cat([self.send(own, key, r) for r, own in enumerate(slices)])

    def add_up(self, terms, key):
        slices = self.scatter([pad(term, len(terms)) for term in terms], key)
        return self.gather(slices, key)[: len(terms[0])]


class Mean:
    """The compressed average of one parameter, with error feedback for signs."""

    def __init__(self, codec, size, ranks):
        self.codec, self.size, self.ranks = codec, size, ranks
        self.width = choose_width(codec, math.ceil(size / ranks))
        self.workers, self.server = [0] * ranks, 0

    def __call__(self, terms):
        if self.ranks == 1:
            return terms[0]
        feeds_back = self.codec == "sign"
        total = 0
        for rank, term in enumerate(terms):
            meant = term + self.workers[rank]
            sent = round_trip(self.codec, pad(meant, self.width), self.width)
            self.workers[rank] = (meant - sent[: self.size]) * feeds_back
            total = total + pad(sent, self.width * self.ranks)
        meant = total / self.ranks + self.server
        sent = round_trip(self.codec, meant, self.width)
        self.server = (meant - sent) * feeds_back
        return sent[: self.size]


class Reference:
    """One flat parameter on all ranks. `step` takes each rank's gradient, and a
    function that clips one rank's, or with None the average."""

    def __init__(self, weight, ranks, lr, betas, weight_decay, eps=1e-8, **settings):
        self.ranks, self.lr, self.decay, self.eps = ranks, lr, weight_decay, eps
        self.beta1, self.beta2 = betas
        self.settings = settings
        self.w = [weight] * ranks
        self.m = [torch.zeros_like(weight)] * ranks
        self.v = torch.zeros_like(weight)
        self.mean = Mean("sign", len(weight), ranks)
        self.t = 0

    def is_exact(self):
        return self.t <= self.settings["freeze_step"]

    def step(self, gradients, clip):
        self.t += 1
        if self.is_exact():
            self.exact(sum(gradients) / self.ranks * clip(None))
        else:
            self.lossy([g * clip(rank) for rank, g in enumerate(gradients)])

    def share(self, w, m):
        self.w, self.m = [w] * self.ranks, [m] * self.ranks

    def blend(self, m, g):
        return self.beta1 * m + (1 - self.beta1) * g

    def live(self, tensor):
        return torch.where(self.v > 0, tensor, 0)

    def spread(self):
        return self.v.sqrt() + self.eps

    def direction(self, w, m):
        return m / self.spread() + self.decay * w

    def update_moments(self, g):
        self.v = self.beta2 * self.v + (1 - self.beta2) * g * g
        return self.blend(self.m[0], g)

    def average_momentum(self, gradients):
        own = [self.live(self.blend(self.m[0], g)) for g in gradients]
        return self.live(self.mean(own))

    def advance(self, m, trust=1):
        self.share(self.w[0] - self.lr * trust * self.direction(self.w[0], m), m)

    def exact(self, g):
        self.advance(self.update_moments(g))


class OneBitAdam(Reference):
    def lossy(self, gradients):
        self.advance(self.average_momentum(gradients))


class QAdam(Reference):
    def is_exact(self):
        return self.t <= self.settings["warmup_steps"]

    def direction(self, w, m):
        spread = (self.v / (1 - self.beta2**self.t)).sqrt() + self.eps
        return m / (1 - self.beta1**self.t) / spread

    def exact(self, g):
        super().exact(g + self.decay * self.w[0])

    def lossy(self, gradients):
        self.mean = Mean("int8", len(self.v), self.ranks)
        decayed = [g + self.decay * self.w[0] for g in gradients]
        self.advance(self.average_momentum(decayed))


def find_trust(w, u):
    return float((w.norm() / u.norm()).clamp(0.01, 10)) if w.any() and u.any() else 1


class Lamb(Reference):
    def is_exact(self):
        return True

    def direction(self, w, m):
        return QAdam.direction(self, w, m) + self.decay * w

    def exact(self, g):
        m = self.update_moments(g)
        self.advance(m, find_trust(self.w[0], self.direction(self.w[0], m)))


class OneBitLamb(Reference):
    trust, factor = 0, 1

    def exact(self, g):
        m = self.update_moments(g)
        trust = find_trust(self.w[0], self.direction(self.w[0], m))
        self.trust, self.fresh = 0.9 * self.trust + 0.1 * trust, self.v
        self.advance(m, trust)

    def lossy(self, gradients):
        m = self.average_momentum(gradients)
        seen = (m - self.beta1 * self.m[0]) / (1 - self.beta1)
        self.fresh = self.beta2 * self.fresh + (1 - self.beta2) * seen * seen
        ratios = self.live(self.spread() / (self.fresh.sqrt() + self.eps))
        length = self.direction(self.w[0], m).norm()
        part = min(1, float((m / self.spread()).norm() / length)) if length else 1
        factor = min(max(max(ratios.tolist(), default=0) * part + 1 - part, 0.5), 4)
        self.factor = min(max(factor, 0.9 * self.factor), 1.1 * self.factor)
        self.advance(m, self.trust * self.factor)


class ZeroOneAdam(Reference):
    gap, exact_steps, interval, local_steps, rates, start = 1, 0, 1, 0, 0, None

    def is_exact(self):
        return self.t <= self.settings["var_freeze_step"] and self.t % self.gap == 0

    def exact(self, g):
        super().exact(g)
        self.exact_steps += 1
        if self.exact_steps % self.settings["var_update_scaler"] == 0:
            self.gap *= 2

    def lossy(self, gradients):
        if self.t <= self.settings["var_freeze_step"]:
            self.advance(self.blend(self.m[0], self.live(self.mean(gradients))))
            return
        if self.start is None:
            self.start, self.mean = self.w[0], Mean("sign", len(self.v), self.ranks)
        for rank, g in enumerate(gradients):
            self.m[rank] = self.live(self.blend(self.m[rank], g))
            w = self.w[rank]
            self.w[rank] = w - self.lr * self.direction(w, self.m[rank])
        self.rates += self.lr
        if self.t % self.interval == 0:
            z = self.mean([self.live((w - self.start) * self.spread()) for w in self.w])
            w = torch.where(self.v > 0, self.start + z / self.spread(), self.w[0])
            self.share(w, self.live(-z / self.rates))
            self.start, self.rates = w, 0
        self.local_steps += 1
        if self.local_steps % self.settings["local_step_scaler"] == 0:
            self.interval = min(2 * self.interval, self.settings["local_step_clipper"])
