"""Dumps, saved graphs, profiles and the notebook's viewer. `test_check.py` has `Step.check`."""

import html.parser
import inspect
import json
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, recordings
from torch import nn
from trainer import Trainer, assert_unchanged

import refrain

HOSTILE = '</script><img src=x onerror="alert(1)">\\"];\n{}%s/*é'


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.GRU(4, 8, batch_first=True)
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))])

    def forward(self, x):
        x = self.memory(x)[0][:, None]
        x = F.scaled_dot_product_attention(x, x, x)
        return self.blocks[0](x.mean((1, 2)))


def site(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getsourcefile(function)}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def batch():
    return torch.randn(3, 2, 4, device=DEVICE), torch.tensor([0, 7, 2], device=DEVICE)


@pytest.fixture(scope="module")
def trained():
    trainer = Trainer(Net())
    trainer.step(*batch())
    trainer.step(*batch())
    return trainer


def dumped(step, path):
    step.dump(path)
    return path.read_text(encoding="utf-8")


def calls_of(plan):
    return {(call["label"], call["site"]) for node in plan["nodes"] for call in node["calls"]}


def command(*args):
    program = "import sys, refrain_command; sys.exit(refrain_command.main())"
    return subprocess.run([sys.executable, "-c", program, *map(str, args)], capture_output=True, text=True)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))


def report_in(page):
    return json.loads(re.search('id="report">(.*?)</script>', page, re.DOTALL)[1])


def test_the_gradient_of_a_view_has_the_line_of_the_view(tmp_path):
    weight = torch.ones(4, 6, device=DEVICE, requires_grad=True)

    def half():
        return weight[:, :3]

    step = refrain.capture(lambda: half().sin().sum().backward())
    step()
    calls = calls_of(json.loads(dumped(step, tmp_path / "plan.json")))
    assert {line for label, line in calls if label == "gradient of slice"} == {site(half, ":3")}


def test_a_dump_names_each_op_with_its_module_and_line(trained, tmp_path):
    plan = json.loads(dumped(trained.step, tmp_path / "plan.json"))
    expected = {
        ('gru in "self.model.memory"', site(Net, "self.memory(x)")),
        ('attention in "self.model"', site(Net, "dot_product")),
        ('layer_norm in "self.model.blocks.0.2"', site(Net, "self.blocks[0]")),
        ('addmm in "self.model.blocks.0.0"', site(Net, "self.blocks[0]")),
    }
    calls = calls_of(plan)
    assert calls >= expected | {(f"gradient of {label}", line) for label, line in expected}
    in_optimizer = {label.partition(" in ")[2] for label, line in calls if line == site(Trainer, "optimizer.step()")}
    assert in_optimizer == {f'"{type(trained.optimizer).__name__}"'}
    assert not [label for label, _ in calls if re.search("recorded|vjp|fallback|backward", label)]
    assert ["self", "model", "blocks", "0", "0"] in [node["scope"] for node in plan["nodes"]]


@pytest.mark.parametrize(("name", "start"), [("a.txt", "plan for"), ("a.dot", "digraph"), ("a.HTML", "<!doctype html")])
def test_the_extension_picks_the_format(trained, tmp_path, name, start):
    text = dumped(trained.step, tmp_path / name)
    assert text.lower().startswith(start)
    assert "self.model.blocks.0.0" in text


def test_a_bad_path_is_an_error_that_loses_nothing(trained, tmp_path):
    (tmp_path / "notes.md").write_text("mine")
    for write in (trained.step.dump, lambda path: trained.step.profile(path, *batch())):
        with pytest.raises(ValueError, match=r"notes\.md.*\.html"):
            write(tmp_path / "notes.md")
    assert (tmp_path / "notes.md").read_text() == "mine"
    for write in (trained.step.dump, trained.step.save):
        with pytest.raises(OSError, match="absent"):
            write(tmp_path / "absent" / "a.txt")


def test_a_step_that_has_not_run_has_nothing_to_show(tmp_path):
    step = refrain.capture(torch.nn.ReLU())
    assert step._repr_html_() is None
    for write in (step.dump, step.save):
        with pytest.raises(refrain.CaptureError, match="call it first"):
            write(tmp_path / "a.txt")


def test_a_node_of_pytorchs_is_named_with_its_op(tmp_path):
    def spectrum(x):
        return torch.view_as_real(torch.fft.rfft(x)).sum()

    step = refrain.capture(spectrum)
    step(torch.randn(8, device=DEVICE))
    plan = json.loads(dumped(step, tmp_path / "plan.json"))
    [node] = [node for node in plan["nodes"] if "PyTorch's" in node["title"]]
    assert "aten._fft_r2c" in node["title"]
    assert calls_of({"nodes": [node]}) == {("fft_r2c", site(spectrum, "rfft"))}
    with pytest.raises(OSError, match="fft_r2c at .*test_inspection.py"):
        step.save(tmp_path / "step.rfn")
    step.profile(tmp_path / "profile.txt", torch.randn(8, device=DEVICE))
    assert "PyTorch's aten._fft_r2c" in (tmp_path / "profile.txt").read_text(encoding="utf-8")


def test_the_command_opens_a_saved_graph(trained, tmp_path):
    trained.step.save(tmp_path / "step.rfn")
    done = command("dump", tmp_path / "step.rfn", "--stage", "plan", "--format", "json", "--target", "cpu")
    assert done.returncode == 0, done.stderr
    assert ('gradient of gru in "self.model.memory"', site(Net, "self.memory(x)")) in calls_of(json.loads(done.stdout))
    assert command("dump", tmp_path / "absent.rfn").returncode == 1


def test_a_notebook_shows_the_viewer_in_a_sandbox(trained, tmp_path):
    [(tag, attributes)] = Page(trained.step._repr_html_()).tags
    assert (tag, attributes["sandbox"]) == ("iframe", "allow-scripts")
    assert attributes["srcdoc"] == dumped(trained.step, tmp_path / "plan.html")


def test_a_modules_name_stays_text(trained, tmp_path):
    model = nn.Sequential()
    model.add_module(HOSTILE, nn.Linear(4, 8))
    trainer = Trainer(model)
    trainer.step(torch.randn(3, 4, device=DEVICE), batch()[1])

    page = dumped(trainer.step, tmp_path / "plan.html")
    assert Page(page).tags == Page(dumped(trained.step, tmp_path / "usual.html")).tags
    assert len(Page(trainer.step._repr_html_()).tags) == 1
    assert any(HOSTILE in "/".join(node["scope"]) for node in report_in(page)["nodes"])
    assert not any("alert" in kernel["source"] for kernel in report_in(page)["kernels"])
    outside_strings = re.sub(r'"(\\.|[^"\\])*"', "", dumped(trainer.step, tmp_path / "plan.dot"))
    assert "alert" not in outside_strings
    trainer.step.save(tmp_path / "step.rfn")
    done = command("dump", tmp_path / "step.rfn", "--stage", "graph")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_profile_times_each_launch_and_changes_nothing(tmp_path, earlier_steps):
    def arguments():
        return torch.randn(4, 6, device=DEVICE).T, torch.tensor([0, 7, 2, 1, 1, 3])

    def profile(trainer, args):
        trainer.step.profile(tmp_path / "profile.html", *args)

    model = lambda: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout())  # noqa: E731
    assert_unchanged(profile, model, arguments, earlier_steps)
    report = report_in((tmp_path / "profile.html").read_text(encoding="utf-8"))
    assert report["profile"]["step_us"] > 0
    assert all(node["time_us"] >= 0 for node in report["nodes"])
    assert any('addmm in "self.model.0"' == label for label, _ in calls_of(report))


def test_a_profile_runs_on_the_users_values(tmp_path):
    rows = torch.tensor([1, 2], device=DEVICE)

    @refrain.capture
    def look_up(table, shift, scale):
        refrain.require_finite(table / scale)
        return table[rows + shift]

    table = torch.ones(4, device=DEVICE)
    look_up.profile(tmp_path / "a.txt", table, torch.tensor(1), scale=1.0)
    assert recordings(look_up) == 0
    with pytest.raises(refrain.LaunchError, match=re.escape(site(look_up.__wrapped__, "table[rows"))):
        look_up.profile(tmp_path / "a.txt", table, torch.tensor(2), scale=1.0)
    with pytest.raises(refrain.LaunchError, match=re.escape(site(look_up.__wrapped__, "require_finite"))):
        look_up.profile(tmp_path / "a.txt", table, torch.tensor(1), scale=0.0)


def test_a_profile_keeps_to_the_branch_of_its_call(tmp_path):
    count = torch.zeros(2, device=DEVICE)

    @refrain.capture
    def advance():
        return count.add_(1).sin() if count[0] < 1 else count.cos()

    advance.profile(tmp_path / "a.json")
    assert "sin" in {label for label, _ in calls_of(json.loads((tmp_path / "a.json").read_text(encoding="utf-8")))}
    assert count.tolist() == [0, 0]


def test_an_error_names_the_module_and_the_line():
    trainer = Trainer(nn.Sequential(nn.Embedding(5, 8)))
    with pytest.raises(refrain.LaunchError) as raised:
        trainer.step(torch.tensor([0, 9, 1], device=DEVICE), batch()[1])
    assert f'embedding in "self.model.0" at {site(Trainer, "self.model(x)")}' in str(raised.value)
