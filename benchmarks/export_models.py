"""Fetch and export the models that real_exports.py and placement.py use.

    pip install torch transformers huggingface_hub onnx onnxscript
    python benchmarks/export_models.py FOLDER

Each model becomes FOLDER/<name>.onnx. One that is already there is kept.
"""

import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, DynamicCache


def minilm(path):
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def piper(path):
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), path)


class WithCache(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, past):
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(input_ids, attention_mask=attention_mask, past_key_values=cache, use_cache=True)
        layers = result.past_key_values.layers
        return result.logits, *(each for layer in layers for each in (layer.keys, layer.values))


def gpt2_cache(path):
    """From the torch.export-based exporter, with external data."""
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", attn_implementation="eager")
    names = [f"{layer}.{part}" for layer in range(model.config.n_layer) for part in ("key", "value")]
    past = [torch.randn(2, 12, 5, 64) for _ in names]
    torch.onnx.export(
        WithCache(model).eval(),
        (torch.randint(1000, (2, 3)), torch.ones(2, 8, dtype=torch.int64), past),
        path,
        input_names=["input_ids", "attention_mask", *(f"past.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(
            {0: "batch", 1: "tokens"},
            {0: "batch", 1: "total"},
            [{0: "batch", 2: "past"} for _ in names],
        ),
        external_data=True,
    )


class QuantizedConv(nn.Module):
    """Symmetric INT8 on the input and per channel on the weights, as TensorRT's quantisers place it."""

    def __init__(self, conv):
        super().__init__()
        self.conv = conv
        self.register_buffer("scales", conv.weight.detach().abs().amax((1, 2, 3)).clamp(min=1e-6) / 127)
        self.register_buffer("zeros", torch.zeros(conv.out_channels, dtype=torch.int32))

    def forward(self, x):
        x = torch.fake_quantize_per_tensor_affine(x, 8 / 127, 0, -128, 127)
        weight = torch.fake_quantize_per_channel_affine(
            self.conv.weight, self.scales, self.zeros, 0, -128, 127
        )
        return functional.conv2d(x, weight, self.conv.bias, self.conv.stride, self.conv.padding)


def resnet_qdq(path):
    """From the TorchScript-based exporter."""
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Conv2d):
                setattr(parent, name, QuantizedConv(child))
    torch.onnx.export(
        model.eval(),
        (torch.randn(1, 3, 224, 224),),
        path,
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        dynamo=False,
    )


class Stereo(nn.Module):
    """InstanceNorm, attention, Resize and GridSample over three inputs, with random weights."""

    def __init__(self, width=32):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, width, 3, 2, 1),
            nn.InstanceNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, 2, 1),
            nn.InstanceNorm2d(width),
            nn.ReLU(),
        )
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.head = nn.Conv2d(2 * width, 2, 3, padding=1)

    def forward(self, left, right, flow):
        a, b = self.encoder(left), self.encoder(right)
        grid = functional.interpolate(flow, size=a.shape[2:], mode="bilinear").permute(0, 2, 3, 1)
        warped = functional.grid_sample(b, grid.tanh(), align_corners=False)
        rows, others = a.flatten(2).transpose(1, 2), warped.flatten(2).transpose(1, 2)
        weights = (self.query(rows) @ self.key(others).transpose(1, 2) / rows.shape[-1] ** 0.5).softmax(-1)
        mixed = (weights @ self.value(others)).transpose(1, 2).reshape(a.shape)
        update = self.head(torch.cat([a, mixed], 1))
        return flow + functional.interpolate(update, size=flow.shape[2:], mode="bilinear")


def stereo(path):
    """From the TorchScript-based exporter."""
    torch.manual_seed(0)
    names = ["left", "right", "flow"]
    torch.onnx.export(
        Stereo().eval(),
        tuple(torch.randn(1, channels, 64, 96) for channels in (3, 3, 2)),
        path,
        input_names=names,
        output_names=["refined"],
        dynamic_axes={name: {2: "height", 3: "width"} for name in [*names, "refined"]},
        dynamo=False,
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for make in (minilm, piper, stereo, resnet_qdq, gpt2_cache):
        if not (path := folder / f"{make.__name__}.onnx").exists():
            make(path)
        print(path)
