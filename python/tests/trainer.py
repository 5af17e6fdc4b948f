"""A training step with every kind of state, for the tests of what must not change any."""

import copy
import random

import torch
import torch.nn.functional as F
from support import DEVICE, recordings

import refrain


class Trainer:
    def __init__(self, model, autocast=False):
        self.model = model.to(DEVICE)
        self.optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.autocast = autocast
        self.count = 0

    @refrain.capture
    def step(self, x, y):
        self.count += 1
        self.optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=self.autocast):
            loss = F.cross_entropy(self.model(x), y.to(DEVICE))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.scheduler.step()
        return loss.detach() / self.count

    def state(self):
        refrain.sync()
        parts = [self.model.state_dict(), self.optimizer.state_dict(), self.scheduler.state_dict()]
        parts += [[p.grad for p in self.model.parameters()], self.count, recordings(self.step), random.getstate()]
        return copy.deepcopy([*parts, torch.get_rng_state(), torch.cuda.get_rng_state_all()])


def assert_unchanged(inspect, model, arguments, earlier_steps):
    """`inspect(trainer, args)` leaves all state as it was, and the run goes on as one without it."""
    runs = []
    for is_inspected in (False, True):
        torch.manual_seed(0)
        trainer = Trainer(model())
        for _ in range(earlier_steps):
            trainer.step(*arguments())
        args = arguments()
        if is_inspected:
            inspect(trainer, args)
        runs.append([trainer.state(), [trainer.step(*args) for _ in range(2)], trainer.state()])
    torch.testing.assert_close(*runs, rtol=0, atol=0)
