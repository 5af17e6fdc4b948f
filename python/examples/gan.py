"""A Wasserstein GAN with a gradient penalty, which learns to draw digits. It needs scikit-learn.

The data are scikit-learn's handwritten digits (E. Alpaydin and C. Kaynak, CC BY 4.0). One graph holds all the updates
of the critic, each with its second derivatives and random numbers, and the update of the generator.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import refrain

BATCH = 64
NOISE = 16
CRITIC_UPDATES = 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=3000)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def network(inputs: int, outputs: int) -> nn.Sequential:
    hidden = [nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


digits = torch.from_numpy(load_digits().data).to(device, torch.float32) / 16
generator = network(NOISE, 64).append(nn.Sigmoid()).to(device)
critic = network(64, 1).to(device)
generator_optimizer = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.9))
critic_optimizer = torch.optim.Adam(critic.parameters(), 1e-3, betas=(0.5, 0.9))


def draw(count: int) -> torch.Tensor:
    images: torch.Tensor = generator(torch.randn(count, NOISE, device=device))
    return images


@refrain.capture
def train_step() -> torch.Tensor:
    for _ in range(CRITIC_UPDATES):
        real = digits[torch.randint(len(digits), (BATCH,), device=device)]
        fake = draw(BATCH).detach()
        between = torch.lerp(real, fake, torch.rand(BATCH, 1, device=device)).requires_grad_()
        [slope] = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        distance: torch.Tensor = critic(real).mean() - critic(fake).mean()
        critic_optimizer.zero_grad()
        (10 * (slope.norm(dim=1) - 1).square().mean() - distance).backward()
        critic_optimizer.step()

    generator_optimizer.zero_grad()
    (-critic(draw(BATCH)).mean()).backward()
    generator_optimizer.step()
    return distance.detach()


for step in range(1, args.steps + 1):
    distance = train_step()
    if step % 500 == 0 or step == args.steps:
        print(f"step {step}: the critic's distance is {distance.item():.3f}")

for row in draw(8).view(8, 8, 8).transpose(0, 1).tolist():
    print("  ".join("".join(2 * " .+#@"[round(4 * pixel)] for pixel in image) for image in row[:6]))
