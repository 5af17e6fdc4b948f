"""The workloads, with random weights. Each gives a module, which maps a batch to its loss, and one batch."""

from collections.abc import Callable

import timm
import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn
from torchvision import models

import handwritten

Workload = tuple[nn.Module, tuple[Tensor, ...]]


class Classifier(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.net(x), y)


class Named(nn.Module):
    """A transformers model, whose inputs go by keyword."""

    def __init__(self, net: nn.Module, *names: str) -> None:
        super().__init__()
        self.net, self.names = net, names

    def forward(self, *batch: Tensor) -> Tensor:
        return self.net(**dict(zip(self.names, batch, strict=True))).loss


def images(net: nn.Module, batch: int, side: int, classes: int = 1000) -> Workload:
    return Classifier(net), (torch.randn(batch, 3, side, side), torch.randint(classes, (batch,)))


def tokens(vocabulary: int, batch: int, length: int) -> tuple[Tensor, ...]:
    return tuple(torch.randint(1, vocabulary, (batch, length)) for _ in range(2))


def encoder(net: nn.Module, batch: int, length: int) -> Workload:
    mask = (torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))).long()
    inputs = (tokens(30000, batch, length)[0], mask, torch.randint(2, (batch,)))
    return Named(net, "input_ids", "attention_mask", "labels"), inputs


def language(net: hf.PreTrainedModel, batch: int, length: int) -> Workload:
    return Named(net, "input_ids", "labels"), tokens(net.config.vocab_size, batch, length)


def llama() -> hf.PreTrainedModel:
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, use_cache=False))


def t5() -> hf.PreTrainedModel:
    return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, use_cache=False))


def qwen2() -> hf.PreTrainedModel:
    """A third of the layers of Qwen2.5-0.5B."""
    sizes = {"vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2}
    return hf.Qwen2ForCausalLM(hf.Qwen2Config(**sizes, **heads, tie_word_embeddings=True, use_cache=False))


def whisper() -> Workload:
    net = hf.WhisperForConditionalGeneration(hf.WhisperConfig(use_cache=False))
    return Named(net, "input_features", "labels"), (torch.randn(8, 80, 3000), tokens(50000, 8, 64)[0])


def unet() -> Workload:
    return handwritten.Unet(), (torch.randn(128, 3, 32, 32), torch.randn(128, 3, 32, 32), torch.randint(1000, (128,)))


def gcn() -> Workload:
    sizes = torch.randint(10, 41, (1024,))
    graph, of_edge = torch.repeat_interleave(sizes), torch.repeat_interleave(4 * sizes)
    ends = [(sizes.cumsum(0) - sizes)[of_edge] + (torch.rand(len(of_edge)) * sizes[of_edge]).long() for _ in range(2)]
    return handwritten.Gcn(), (torch.rand(len(graph), 16), *ends, graph, torch.randint(4, (1024,)))


ZOO: dict[str, Callable[[], Workload]] = {
    "cnn-cifar": lambda: images(handwritten.small_cnn(), 96, 32, 10),
    "resnet18-cifar": lambda: images(models.resnet18(num_classes=10), 128, 32, 10),
    "resnet50": lambda: images(models.resnet50(), 128, 224),
    "mobilenet-v2": lambda: images(models.mobilenet_v2(), 64, 224),
    "convnext-tiny": lambda: images(timm.create_model("convnext_tiny"), 64, 224),
    "vit-small": lambda: images(timm.create_model("vit_small_patch16_224"), 64, 224),
    "unet": unet,
    "bert-base": lambda: encoder(hf.BertForSequenceClassification(hf.BertConfig()), 32, 128),
    "t5-small": lambda: language(t5(), 32, 128),
    "llama-135m": lambda: language(llama(), 8, 1024),
    "llama-plain": lambda: (handwritten.Llama(), tokens(49152, 8, 1024)),
    "lstm-lm": lambda: (handwritten.LstmModel(), tokens(10000, 20, 35)),
    "lstm-long": lambda: (handwritten.LongLstm(), (torch.randn(16, 1024, 768), torch.randint(10, (16,)))),
    "gcn": gcn,
    "efficientnet-b0": lambda: images(models.efficientnet_b0(), 64, 224),
    "densenet121": lambda: images(models.densenet121(), 64, 224),
    "regnet-y": lambda: images(models.regnet_y_1_6gf(), 64, 224),
    "swin-tiny": lambda: images(timm.create_model("swin_tiny_patch4_window7_224"), 64, 224),
    "distilbert": lambda: encoder(hf.DistilBertForSequenceClassification(hf.DistilBertConfig()), 16, 384),
    "qwen2": lambda: language(qwen2(), 4, 512),
    "whisper-tiny": whisper,
}
