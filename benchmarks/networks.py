"""The benchmark's networks in PyTorch. Those that are not loaded from the hub get seeded random weights."""

import itertools

import torch
import transformers
from torch import nn


class FirstOutput(nn.Module):
    """A `transformers` model as a function from one tensor to one tensor."""

    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x):
        return self.model(x, **self.options)[0]


class Recurrent(nn.Module):
    def __init__(self, directions=2):
        super().__init__()
        self.layers = nn.LSTM(128, 256, num_layers=2, batch_first=True, bidirectional=directions == 2)
        self.head = nn.Linear(256 * directions, 32)

    def forward(self, x):
        return self.head(self.layers(x)[0])


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()
        self.down = nn.ModuleList(map(_convolutions, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, stride=2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(_convolutions(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        x, skips = self.down[0](x), []
        for down in self.down[1:]:
            skips.append(x)
            x = down(nn.functional.max_pool2d(x, 2))
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.scores = nn.Embedding(30000, 64), nn.Linear(64, 20000)

    def forward(self, x):
        return self.scores(self.items(x).mean(1)).log_softmax(-1).topk(10).values


def _image_decoder():
    def normalized(outputs):
        return nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, outputs, 3, padding=1)

    blocks = (Residual(*normalized(128)) for _ in range(3))
    upsample = nn.Upsample(scale_factor=2, mode="bilinear")
    return nn.Sequential(nn.Conv2d(4, 128, 3, padding=1), *blocks, upsample, *normalized(3))


def _separable(first, kernel, widths):
    """`first`, and then a depthwise and a pointwise convolution from each width to the next."""
    layers = [first, nn.ReLU()]
    for inputs, outputs in itertools.pairwise((first.out_channels, *widths)):
        depthwise = nn.Conv2d(inputs, inputs, kernel, padding=kernel // 2, groups=inputs)
        layers += [depthwise, nn.ReLU(), nn.Conv2d(inputs, outputs, 1), nn.ReLU()]
    return nn.Sequential(*layers)


def _convolutions(inputs, outputs):
    first, second = nn.Conv2d(inputs, outputs, 3, padding=1), nn.Conv2d(outputs, outputs, 3, padding=1)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


def _calibrated(model):
    """With fresh batch statistics a deep random network's output vanishes, and checking it would mean nothing."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return FirstOutput(model)


def _mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


def _pretrained(family, repository, **options):
    return FirstOutput(getattr(transformers, family).from_pretrained(repository), **options)


def _mobilenet():
    return _calibrated(transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(tf_padding=False)))


def _resnet18():
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    return _calibrated(transformers.ResNetForImageClassification(config))


def _deep_bert():
    config = transformers.BertConfig(hidden_size=64, num_hidden_layers=48, num_attention_heads=4, intermediate_size=128)
    return FirstOutput(transformers.BertModel(config, add_pooling_layer=False))


_NETWORKS = {
    "mlp": _mlp,
    "mlp-32": _mlp,
    "minilm": lambda: _pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "resnet50": lambda: _pretrained("AutoModelForImageClassification", "microsoft/resnet-50"),
    "gpt2": lambda: _pretrained("AutoModelForCausalLM", "distilbert/distilgpt2", use_cache=False),
    "dinov2": lambda: _pretrained("AutoModel", "facebook/dinov2-small"),
    "whisper": lambda: FirstOutput(transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder),
    "mobilenet": _mobilenet,
    "resnet18": _resnet18,
    "unet": UNet,
    "lstm": Recurrent,
    "lstm-batch": lambda: Recurrent(directions=1),
    "image-decoder": _image_decoder,
    "narrow-layers": lambda: _separable(nn.Conv2d(3, 8, 3, padding=1), 3, (12, 20, 6)),
    "large-windows": lambda: _separable(nn.Conv2d(3, 96, 4, 4), 13, (96, 96, 96)),
    "ranker": Ranker,
    "deep-bert": _deep_bert,
}


def build(name):
    """The network in evaluation mode, with the same weights every time."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    return _NETWORKS[name]().eval()
