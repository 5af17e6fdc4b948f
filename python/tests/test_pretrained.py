"""The real DistilBERT, with its dropout, fine-tuned through the decorator."""

import os

import pytest
import torch
import transformers
from support import DEVICE, recordings

import refrain

NAME = "distilbert/distilbert-base-uncased"
TEXTS = ["a warm and funny film", "dull", "I loved it", "far too long and boring"]
LABELS = [1, 0, 1, 0]
STEPS = 8
SAVED_AFTER = 5


@pytest.fixture(scope="module")
def batch():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        transformers.AutoModel.from_pretrained(NAME)
    except OSError as error:
        if os.environ.get("REFRAIN_REQUIRE_DOWNLOADS"):
            raise
        pytest.skip(f"{NAME} cannot be fetched: {error}")
    return dict(tokenizer(TEXTS, padding=True, return_tensors="pt"), labels=torch.tensor(LABELS))


class Run:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME).to(DEVICE).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 2e-4, total_steps=2 * STEPS)
        self.parts = [self.model, self.optimizer, self.scheduler]

    @refrain.capture
    def step(self, batch):
        loss = self.model(**{name: x.to(DEVICE) for name, x in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return loss.item()

    def save(self, path):
        torch.save([[x.state_dict() for x in self.parts], torch.get_rng_state(), torch.cuda.get_rng_state_all()], path)

    def load(self, path):
        states, host_generator, gpu_generators = torch.load(path)
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(state)
        torch.set_rng_state(host_generator)
        torch.cuda.set_rng_state_all(gpu_generators)


@pytest.fixture(scope="module")
def unbroken(batch, tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "checkpoint.pt"
    run = Run(seed=0)
    losses = [run.step(batch) for _ in range(SAVED_AFTER)]
    run.save(path)
    losses += [run.step(batch) for _ in range(SAVED_AFTER, STEPS)]
    yield run, losses, path
    path.unlink()


def test_it_learns_and_save_pretrained_keeps_that(batch, unbroken, tmp_path):
    run, losses, _ = unbroken
    assert losses[-1] < losses[0] / 2
    assert recordings(run.step) <= 3
    run.model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), run.model.state_dict(), rtol=0, atol=0, check_device=False)
    assert loaded(**batch).logits.argmax(1).tolist() == LABELS


def test_a_resumed_run_repeats_an_unbroken_one_bit_for_bit(batch, unbroken):
    run, losses, path = unbroken
    resumed = Run(seed=1)
    resumed.load(path)
    assert [resumed.step(batch) for _ in range(SAVED_AFTER, STEPS)] == losses[SAVED_AFTER:]
    torch.testing.assert_close(resumed.model.state_dict(), run.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(resumed.optimizer.state_dict(), run.optimizer.state_dict(), rtol=0, atol=0)
