"""Small copies of common architectures. Each entry gives a model, a function that makes a batch, and the loss."""

import timm
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torchvision import models

VOCABULARY = 50
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def classifier(model, *shape, pick=lambda output: output):
    return (
        model,
        lambda: (torch.randn(shape), torch.randint(5, shape[:1])),
        lambda x, y: F.cross_entropy(pick(model(x)), y),
    )


def segmenter(model, side, pick=lambda output: output):
    def batch():
        return torch.randn(4, 3, side, side), torch.randint(5, (4, side, side))

    return model, batch, lambda x, y: F.cross_entropy(pick(model(x)), y)


def by_name(model, batch):
    return model, lambda: (batch(),), lambda inputs: model(**inputs).loss


def tokens(*shape):
    return torch.randint(3, VOCABULARY, shape)


def padding_mask():
    return (torch.arange(12) < torch.randint(5, 12, (3, 1))).long()


def language(model, is_padded=False):
    def batch():
        return {"input_ids": tokens(3, 12), "labels": tokens(3, 12)} | (
            {"attention_mask": padding_mask()} if is_padded else {}
        )

    return by_name(model, batch)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU())

        self.down = nn.ModuleList([block(3, 4), block(4, 8), block(8, 8)])
        self.transposed = nn.ConvTranspose2d(8, 8, 2, stride=2)
        self.up = nn.ModuleList([block(16, 4), nn.Conv2d(8, 5, 1)])

    def forward(self, x):
        top = self.down[0](x)
        middle = self.down[1](F.max_pool2d(top, 2))
        x = self.up[0](torch.cat([self.transposed(self.down[2](F.avg_pool2d(middle, 2))), middle], 1))
        return self.up[1](torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), top], 1))


def deeplab():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ReLU())
    pyramid = models.segmentation.deeplabv3.ASPP(8, [1, 2, 3], 8)
    body = models._utils.IntermediateLayerGetter(backbone, {"2": "out"})
    return segmenter(
        models.segmentation.DeepLabV3(body, nn.Sequential(pyramid, nn.Conv2d(8, 5, 1))), 16, lambda out: out["out"]
    )


def encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2)

    def loss(x, mask, y):
        return F.cross_entropy(model(x, src_key_padding_mask=mask)[:, 0], y)

    return model, lambda: (torch.randn(3, 12, 16), padding_mask() == 0, torch.randint(5, (3,))), loss


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    config = hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, dropout_rate=0.0, **sizes)
    return language(hf.T5ForConditionalGeneration(config), is_padded=True)


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    config = hf.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        **{"vocab_size": VOCABULARY, "num_mel_bins": 8, "d_model": 32, "max_source_positions": 10},
    )
    model = hf.WhisperForConditionalGeneration(config)
    return by_name(model, lambda: {"input_features": torch.randn(2, 8, 20), "labels": tokens(2, 6)})


def wav2vec2():
    """NumPy draws its masks over time, so each of its calls is recorded."""
    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 4}
    dropouts = {f"{name}_dropout": 0.0 for name in ("hidden", "activation", "attention")}
    config = hf.Wav2Vec2Config(**SIZES, **convolutions, **dropouts, num_conv_pos_embedding_groups=2, layerdrop=0.0)
    model = hf.Wav2Vec2ForSequenceClassification(config)
    return by_name(model, lambda: {"input_values": torch.randn(2, 400), "labels": torch.randint(2, (2,))})


def clip():
    text = SIZES | {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2}
    config = hf.CLIPConfig(
        text_config=text, vision_config=SIZES | {"image_size": 16, "patch_size": 8}, projection_dim=8
    )
    return by_name(
        hf.CLIPModel(config),
        lambda: {"input_ids": tokens(3, 7), "pixel_values": torch.randn(3, 3, 16, 16), "return_loss": True},
    )


def gcn():
    layers = nn.ModuleList([nn.Linear(6, 8), nn.Linear(8, 5)])

    def loss(x, edges, y, is_training):
        source, target = edges
        scale = torch.ones_like(x[:, 0]).index_add(0, target, torch.ones_like(target, dtype=x.dtype)).rsqrt()
        for layer in layers:
            x = layer(x.relu()) * scale[:, None]
            x = x.index_add(0, target, x[source]) * scale[:, None]
        return F.cross_entropy(x[is_training], y[is_training])

    return (
        layers,
        lambda: (torch.randn(20, 6), torch.randint(20, (2, 50)), torch.randint(5, (20,)), torch.rand(20) < 0.6),
        loss,
    )


def bags():
    tables = nn.ModuleList(nn.EmbeddingBag(VOCABULARY, 5, mode=mode) for mode in ("sum", "mean", "max"))

    def batch():
        return tokens(20), F.pad(torch.randint(20, (3,)).sort().values, (1, 0)), torch.randint(5, (4,))

    return tables, batch, lambda x, offsets, y: F.cross_entropy(sum(table(x, offsets) for table in tables), y)


def video():
    body = [nn.Conv3d(2, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ReLU(), nn.MaxPool3d(2), nn.Conv3d(4, 5, 2)]
    return classifier(nn.Sequential(*body, nn.AdaptiveAvgPool3d(1), nn.Flatten()), 3, 2, 4, 8, 8)


def from_timm(name, side=32, **options):
    return classifier(timm.create_model(name, num_classes=5, **options), 4, 3, side, side)


def decoder(kind, **options):
    return hf.AutoModelForCausalLM.from_config(kind(vocab_size=VOCABULARY, **SIZES, num_key_value_heads=1, **options))


ARCHITECTURES = {
    "resnet": lambda: from_timm("resnet10t", channels=(8, 8, 16, 16), stem_width=8),
    "mobilenet-v3": lambda: classifier(models.mobilenet_v3_small(num_classes=5, width_mult=0.25), 4, 3, 64, 64),
    "efficientnet": lambda: from_timm("test_efficientnet", 64),
    "densenet": lambda: classifier(models.DenseNet(4, (2, 2), 8, 2, num_classes=5), 4, 3, 32, 32),
    "convnext": lambda: from_timm("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
    "swin": lambda: classifier(
        models.SwinTransformer([2, 2], 8, [2, 2], [1, 2], [4, 4], 2.0, 0.0, 0.0, 0.0, 5), 2, 3, 16, 16
    ),
    "vit": lambda: from_timm("vit_tiny_patch16_224", img_size=32, embed_dim=48, depth=2),
    "unet": lambda: segmenter(UNet(), 16),
    "deeplab": deeplab,
    "lstm": lambda: classifier(
        nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True), 3, 7, 6, pick=lambda out: out[0][:, -1]
    ),
    "gru": lambda: classifier(nn.GRU(6, 8, 2, batch_first=True), 3, 7, 6, pick=lambda out: out[1][-1]),
    "encoder": encoder,
    "bert": lambda: language(hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, **SIZES)), is_padded=True),
    "gpt2": lambda: language(hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=2))),
    "llama": lambda: language(decoder(hf.LlamaConfig, use_cache=False)),
    "llama-padded": lambda: language(decoder(hf.LlamaConfig), is_padded=True),
    "t5": t5,
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "clip": clip,
    "mamba": lambda: language(
        hf.MambaForCausalLM(hf.MambaConfig(vocab_size=VOCABULARY, hidden_size=16, state_size=4, num_hidden_layers=1))
    ),
    "mixtral": lambda: language(decoder(hf.MixtralConfig, num_local_experts=4, output_router_logits=True)),
    "gcn": gcn,
    "embedding-bag": bags,
    "conv3d": video,
}


def without_dropout(model):
    """Refrain draws other random numbers than PyTorch does."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0
