"""Fine-tunes DistilBERT to classify texts, and saves it for `from_pretrained`. It needs transformers.

With no `--data`, it learns which package of Python's standard library a docstring comes from.
"""

import argparse
import ast
import csv
import random
import sysconfig
from pathlib import Path

import torch
import transformers

import refrain

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, help="a CSV file with the columns `text` and `label`")
parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a name on Hugging Face, or a folder")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch", type=int, default=16)
parser.add_argument("--length", type=int, default=48, help="tokens in each text")
parser.add_argument("--out", type=Path, help="a folder for the trained model")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def docstrings(package: str) -> list[tuple[str, str]]:
    files = sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    texts = [ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return [(text, package) for text in dict.fromkeys(texts) if text]


if args.data:
    with args.data.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file, restval="")
        if not {"text", "label"} <= set(reader.fieldnames or ()):
            parser.error(f"{args.data} needs the columns `text` and `label`")
        rows = [(row["text"], row["label"]) for row in reader]
else:
    rows = [row for package in ("asyncio", "email", "importlib", "logging") for row in docstrings(package)]
random.Random(0).shuffle(rows)
names = sorted({label for _, label in rows})
if len(rows) < 10 or len(names) < 2:
    parser.error("the data needs at least 10 rows and 2 labels")

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
model = transformers.AutoModelForSequenceClassification.from_pretrained(
    args.model, id2label=dict(enumerate(names)), ignore_mismatched_sizes=True
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
scheduler = transformers.get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)

# All texts are padded to one length, since each shape of a batch gets a graph of its own.
texts = [text for text, _ in rows]
data = dict(tokenizer(texts, padding="max_length", truncation=True, max_length=args.length, return_tensors="pt"))
data["labels"] = torch.tensor([names.index(label) for _, label in rows])
held_out = len(rows) // 10


@refrain.capture
def train_step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss: torch.Tensor = model(**{name: x.to(device) for name, x in batch.items()}).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


model.train()
for step in range(1, args.steps + 1):
    chosen = torch.randint(held_out, len(rows), (args.batch,))
    loss = train_step({name: x[chosen] for name, x in data.items()})
    scheduler.step()
    if step % 20 == 0 or step == args.steps:
        print(f"step {step}: loss {loss.item():.3f}")

# The weights are the model's own, so plain PyTorch goes on from here.
model.eval()
correct = 0
with torch.no_grad():
    for chosen in torch.arange(held_out).split(args.batch):
        batch = {name: x[chosen].to(device) for name, x in data.items()}
        correct += (model(**batch).logits.argmax(1) == batch["labels"]).sum().item()
print(f"held-out accuracy: {correct / held_out:.1%} of {held_out} texts in {len(names)} classes")
if args.out:
    model.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
