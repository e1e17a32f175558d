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


class CrossStage(nn.Module):
    """YOLOv5's C3 block: half the channels go through bottlenecks, and the halves are joined again."""

    def __init__(self, inputs, outputs, depth=1, block=Residual):
        super().__init__()
        half = outputs // 2
        bottlenecks = (block(_silu_layer(half, half), _silu_layer(half, half, 3)) for _ in range(depth))
        self.long, self.short = nn.Sequential(_silu_layer(inputs, half), *bottlenecks), _silu_layer(inputs, half)
        self.join = _silu_layer(outputs, outputs)

    def forward(self, x):
        return self.join(torch.cat([self.long(x), self.short(x)], 1))


class Detector(nn.Module):
    """A one-stage detector with the layout and the widths of YOLOv5s."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(_silu_layer(3, 32, 6, 2), _silu_layer(32, 64, 3, 2), CrossStage(64, 64))
        self.stages = nn.ModuleList(
            nn.Sequential(_silu_layer(width // 2, width, 3, 2), CrossStage(width, width, depth))
            for width, depth in ((128, 2), (256, 3), (512, 1))
        )
        self.before_pools, self.after_pools = _silu_layer(512, 256), _silu_layer(1024, 512)
        self.narrow = nn.ModuleList(_silu_layer(2 * width, width) for width in (256, 128))
        self.top_down = nn.ModuleList(CrossStage(2 * width, width, 1, nn.Sequential) for width in (256, 128))
        self.shrink = nn.ModuleList(_silu_layer(width, width, 3, 2) for width in (128, 256))
        self.bottom_up = nn.ModuleList(CrossStage(width, width, 1, nn.Sequential) for width in (256, 512))
        self.heads = nn.ModuleList(nn.Conv2d(width, 255, 1) for width in (128, 256, 512))

    def forward(self, x):
        x = self.stem(x)
        skips = [x := stage(x) for stage in self.stages][:-1]
        x = self.before_pools(x)
        x = self.after_pools(torch.cat([x, *(x := nn.functional.max_pool2d(x, 5, 1, 2) for _ in range(3))], 1))
        laterals = []
        for narrow, merge in zip(self.narrow, self.top_down, strict=True):
            laterals.append(narrow(x))
            x = merge(torch.cat([nn.functional.interpolate(laterals[-1], scale_factor=2), skips.pop()], 1))
        levels = [x]
        for shrink, merge in zip(self.shrink, self.bottom_up, strict=True):
            levels.append(merge(torch.cat([shrink(levels[-1]), laterals.pop()], 1)))
        return torch.cat([head(level).flatten(2) for head, level in zip(self.heads, levels, strict=True)], 2)


def _silu_layer(inputs, outputs, kernel=1, stride=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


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
    return model


def _mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


def _pretrained(family, repository, **options):
    return FirstOutput(getattr(transformers, family).from_pretrained(repository), **options)


def _mobilenet():
    config = transformers.MobileNetV2Config(tf_padding=False)
    return FirstOutput(_calibrated(transformers.MobileNetV2ForImageClassification(config)))


def _configured(family, task, **options):
    """A family's default configuration, which is its smallest published size unless `options` say otherwise."""
    model = getattr(transformers, family + task)(getattr(transformers, f"{family}Config")(**options))
    return FirstOutput(
        _calibrated(model) if any(isinstance(each, nn.BatchNorm2d) for each in model.modules()) else model
    )


def _resnet18():
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    return FirstOutput(_calibrated(transformers.ResNetForImageClassification(config)))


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
    "detector": lambda: _calibrated(Detector()),
    "deep-bert": _deep_bert,
    "swin": lambda: _configured("Swin", "ForImageClassification"),
    "convnext": lambda: _configured("ConvNext", "ForImageClassification", layer_scale_init_value=0.5),
    "efficientnet": lambda: _configured(
        "EfficientNet", "ForImageClassification", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
    ),
    "mobilevit": lambda: _configured("MobileViT", "ForImageClassification"),
    "segformer": lambda: _configured("Segformer", "ForSemanticSegmentation", num_labels=19),
    "yolos": lambda: _configured(
        "Yolos",
        "ForObjectDetection",
        hidden_size=192,
        num_attention_heads=3,
        intermediate_size=768,
        image_size=[320, 320],
    ),
    "wav2vec2": lambda: _configured("Wav2Vec2", "ForCTC", num_hidden_layers=4),
}


def build(name):
    """The network in evaluation mode, with the same weights every time."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    return _NETWORKS[name]().eval()
