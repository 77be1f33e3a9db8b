"""Tiny instances of nine kinds of model, each with its inputs and its loss.

`MODELS[name].build()` gives the model in training mode, `specs()` the inputs to trace it with, and `inputs(sizes)` real
ones. `sizes` lists values for the symbols other than the example's. `checkpointed(model)` checkpoints its blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shapetrace import spec


class UNet(nn.Module):
    def __init__(self, widths=(4, 8, 16)):
        super().__init__()
        self.down = nn.ModuleList(map(self.stage, (3, *widths[:-1]), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(self.stage(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def stage(channels, width):
        return nn.Sequential(nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True))

    def forward(self, x):
        skips = []
        for stage in self.down[:-1]:
            skips.append(stage(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, stage in zip(self.grow, self.up):
            x = stage(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def _resnet():
    import timm

    return timm.create_model("resnet18", channels=(64, 16, 24, 32), num_classes=10)


def _mobilenet():
    from torchvision.models import mobilenet_v3_small

    return mobilenet_v3_small(width_mult=0.25, num_classes=10)


def _convnext():
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    return ConvNeXt([CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 2)], 0.1, num_classes=10)


def _vit():
    from timm.models import VisionTransformer

    return VisionTransformer(img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=2, num_classes=10)


def _swin():
    from timm.models import SwinTransformer

    shape = {"img_size": 32, "patch_size": 2, "window_size": 4, "depths": (2, 2), "num_heads": (1, 2)}
    return SwinTransformer(embed_dim=16, num_classes=10, **shape)


_SMALL = {"vocab_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 32}


def _bert():
    from transformers import BertConfig, BertForMaskedLM

    return BertForMaskedLM(BertConfig(intermediate_size=64, max_position_embeddings=64, **_SMALL))


def _gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_positions=64, use_cache=False, bos_token_id=0, eos_token_id=0, **_SMALL))


def _llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(intermediate_size=80, num_key_value_heads=2, use_cache=False, **_SMALL))


@dataclass(frozen=True)
class Model:
    make: Callable[[], nn.Module]
    axes: str
    sizes: tuple[dict[str, int], ...]
    blocks: str = ""  # the class to checkpoint; none for transformers, which have their own switch

    def build(self):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self.make().train()

    def specs(self):
        if self.blocks:
            return {"x": spec(self.axes)}
        return dict.fromkeys(("input_ids", "labels"), spec(self.axes, torch.long))

    def inputs(self, sizes):
        shape = [sizes.get(axis.partition("=")[0]) or int(axis) for axis in self.axes.split()]
        generator = torch.Generator().manual_seed(0)
        if self.blocks:
            return {"x": torch.randn(shape, generator=generator)}
        return {name: torch.randint(96, shape, generator=generator) for name in ("input_ids", "labels")}

    def loss(self, output):
        return output.float().square().mean() if self.blocks else output.loss

    def checkpointed(self, model, reentrant=False):
        if not self.blocks:
            enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
            enable({"use_reentrant": reentrant})
            return model
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if type(child).__name__ == self.blocks:
                    setattr(parent, name, Checkpointed(child, reentrant))
        return model


class Checkpointed(nn.Module):
    def __init__(self, block, reentrant):
        super().__init__()
        self.block, self.reentrant = block, reentrant

    def forward(self, *args, **kwargs):
        return checkpoint(partial(self.block, **kwargs), *args, use_reentrant=self.reentrant)


_IMAGES = "batch=2 3 h=64 w=64", ({"batch": 3, "h": 72, "w": 88}, {"batch": 5, "h": 100, "w": 40})
_FIXED = "batch=2 3 32 32", ({"batch": 3}, {"batch": 17})
_TEXT = "batch=2 seq=8", ({"batch": 3, "seq": 11}, {"batch": 7, "seq": 48})

MODELS = {
    "resnet18": Model(_resnet, *_IMAGES, "BasicBlock"),
    "mobilenetv3": Model(_mobilenet, *_IMAGES, "InvertedResidual"),
    "convnext": Model(_convnext, *_IMAGES, "CNBlock"),
    "vit": Model(_vit, *_FIXED, "Block"),
    "swin": Model(_swin, *_FIXED, "SwinTransformerBlock"),
    "unet": Model(UNet, *_IMAGES, "Sequential"),
    "bert": Model(_bert, *_TEXT),
    "gpt2": Model(_gpt2, *_TEXT),
    "llama": Model(_llama, *_TEXT),
}
