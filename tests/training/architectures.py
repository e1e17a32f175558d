"""Tiny, freshly initialised PyTorch networks. Each gives class scores on the last axis, or on axis 1 for images."""

import math

import torch
import transformers
from torch import nn

BATCH, LENGTH, WIDTH, WORDS, CLASSES = 4, 6, 8, 11, 3
LAYERS = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}


class Logits(nn.Module):
    """A model of `transformers`, called with one tensor."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


class Decoder(Logits):
    def forward(self, x):
        return self.model(x, attention_mask=torch.ones_like(x), use_cache=False).logits


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.lora_A = nn.Linear(base.in_features, 2, bias=False)
        self.lora_B = nn.Linear(2, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.base(x) + 2 * self.lora_B(self.lora_A(x))


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embedding, self.layer, self.head = nn.Embedding(WORDS, 5), layer, nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        return self.head(self.layer(self.embedding(x))[0][:, -1])


class SharedBlock(nn.Module):
    """One block, run twice, between two norms of their own."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.block = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        return self.head(self.last(self.block(self.block(self.first(x)))))


class Tokens(nn.Module):
    """Bare parameters that begin equal: two tokens, a table of positions, two layer scales and a gate."""

    def __init__(self):
        super().__init__()
        self.class_token, self.register_token = (nn.Parameter(torch.zeros(1, 1, WIDTH)) for _ in range(2))
        self.places = nn.Parameter(torch.zeros(1, LENGTH + 2, WIDTH))
        self.first_scale, self.second_scale = (nn.Parameter(torch.full((WIDTH,), 0.1)) for _ in range(2))
        self.gate = nn.Parameter(torch.zeros(1))
        self.first, self.second, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        tokens = (token.expand(x.shape[0], -1, -1) for token in (self.class_token, self.register_token))
        x = torch.cat([*tokens, x], 1) + self.places + torch.arange(WIDTH) / WIDTH
        x = x + self.first_scale * self.first(x)
        x = x + self.second_scale * self.second(x) + self.gate * x.tanh()
        return self.head(x)


class FixedTables(nn.Module):
    """Attention amid buffers: input statistics, sinusoidal positions, rotary tables, ALiBi and a window mask."""

    def __init__(self):
        super().__init__()
        places = torch.arange(LENGTH).float()
        angles = places[:, None] * 100 ** -(torch.arange(0, WIDTH, 2) / WIDTH)
        tables = {
            "mean": torch.rand(WIDTH),
            "std": torch.rand(WIDTH) + 1,
            "positions": torch.cat([angles.sin(), angles.cos()], 1),
            "cos": 1.19 * (angles / 4).repeat(1, 2).cos(),
            "sin": 1.19 * (angles / 4).repeat(1, 2).sin(),
            "alibi": -(places[:, None] - places).abs() / 2,
            "window": -100.0 * ((places[:, None] < 3) != (places < 3)),
        }
        for name, table in tables.items():
            self.register_buffer(name, table)
        self.query, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)

    def forward(self, x):
        x = (x - self.mean) / self.std + self.positions[None, :LENGTH]
        query = self.query(x)
        query = query * self.cos[None] + query.flip(-1) * self.sin[None]
        scores = query @ x.transpose(1, 2) / math.sqrt(WIDTH) + self.alibi + self.window
        return self.head(self.norm(scores.softmax(-1) @ x))


class Spectrogram(nn.Module):
    """A short-time Fourier transform as a convolution, then mel filters."""

    def __init__(self):
        super().__init__()
        angles = 2 * math.pi * torch.arange(9)[:, None] * torch.arange(16) / 16
        self.register_buffer("basis", (torch.cat([angles.cos(), -angles.sin()]) * torch.hann_window(16))[:, None])
        self.register_buffer("mel", (1 - (torch.arange(9) - torch.tensor([[1], [2.5], [4.5], [7]])).abs() / 2).relu())
        self.hidden, self.head = nn.Linear(4, WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        parts = nn.functional.conv1d(x.flatten(1)[:, None], self.basis, stride=8).square()
        bands = (parts[:, :9] + parts[:, 9:]).transpose(1, 2) @ self.mel.T
        return self.head(self.hidden((bands + 1).log()).tanh().mean(1))


def bert():
    config = transformers.BertConfig(
        vocab_size=WORDS, max_position_embeddings=LENGTH, type_vocab_size=1, num_labels=CLASSES, **LAYERS
    )
    return Logits(transformers.BertForSequenceClassification(config))


def lora():
    network = bert()
    for layer in network.model.bert.encoder.layer:
        attention = layer.attention.self
        attention.query, attention.value = LoRA(attention.query), LoRA(attention.value)
    return network


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=WORDS, bos_token_id=1, eos_token_id=1, n_positions=LENGTH, n_embd=WIDTH, n_layer=2, n_head=2
    )
    return Decoder(transformers.GPT2LMHeadModel(config))


def llama():
    config = transformers.LlamaConfig(vocab_size=WORDS, num_key_value_heads=1, **LAYERS)
    return Decoder(transformers.LlamaForCausalLM(config))


def neox():
    """Each block normalizes its input twice, for attention and for the perceptron beside it."""
    config = transformers.GPTNeoXConfig(vocab_size=WORDS, rotary_pct=0.5, **LAYERS)
    return Decoder(transformers.GPTNeoXForCausalLM(config))


def vit():
    config = transformers.ViTConfig(image_size=6, patch_size=3, num_channels=2, num_labels=CLASSES, **LAYERS)
    return Logits(transformers.ViTForImageClassification(config))


def convolutional(norm):
    """The activation keeps exporters from folding the norm into the convolution."""
    blocks = [(nn.Conv2d(channels, 4, 3, padding=1), nn.Tanh(), norm()) for channels in (2, 4)]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Conv2d(4, CLASSES, 1))


def encoder():
    """Its layers begin as copies of one another."""
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 12, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(WIDTH, CLASSES))


def perceptron():
    blocks = [(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.PReLU()) for _ in range(2)]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Linear(WIDTH, CLASSES))


def tokens():
    """Without token 0, which pads: PyTorch gives its embedding no gradient, and a file cannot say so."""
    return torch.randint(1, WORDS, (BATCH, LENGTH))


def vectors():
    return torch.randn(BATCH, LENGTH, WIDTH)


def images():
    return torch.randn(BATCH, 2, 6, 6)


#: How to make each network, and a batch for it.
ARCHITECTURES = {
    "bert": (bert, tokens),
    "lora": (lora, tokens),
    "gpt2": (gpt2, tokens),
    "llama": (llama, tokens),
    "neox": (neox, tokens),
    "vit": (vit, images),
    "lstm": (lambda: Recurrent(nn.LSTM(5, WIDTH, 2, batch_first=True)), tokens),
    "gru": (lambda: Recurrent(nn.GRU(5, WIDTH // 2, batch_first=True, bidirectional=True)), tokens),
    "batch_norm": (lambda: convolutional(lambda: nn.BatchNorm2d(4)), images),
    "group_norm": (lambda: convolutional(lambda: nn.GroupNorm(2, 4)), images),
    "instance_norm": (lambda: convolutional(lambda: nn.InstanceNorm2d(4, affine=True)), images),
    "plain_instance_norm": (lambda: convolutional(lambda: nn.InstanceNorm2d(4)), images),
    "perceptron": (perceptron, vectors),
    "encoder": (encoder, vectors),
    "shared_block": (SharedBlock, vectors),
    "tokens": (Tokens, vectors),
    "fixed_tables": (FixedTables, vectors),
    "spectrogram": (Spectrogram, vectors),
}
