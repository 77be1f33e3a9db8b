"""A U-Net tells which image sizes it accepts. Run it with ``python examples/unet.py``."""

import torch
from torch import nn

from shapetrace import GuardError, spec, trace


def double_conv(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.ReLU(inplace=True),
    )


class Up(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.grow = nn.ConvTranspose2d(2 * channels, channels, 2, stride=2)
        self.conv = double_conv(2 * channels, channels)

    def forward(self, x: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        return self.conv(torch.cat([skip, self.grow(x)], dim=1))


class UNet(nn.Module):
    """Four poolings down, and four steps up."""

    def __init__(self, channels: int = 3, classes: int = 2, width: int = 32) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(4)]
        self.down = nn.ModuleList(double_conv(a, b) for a, b in zip([channels, *widths], widths))
        self.pool = nn.MaxPool2d(2)
        self.bottom = double_conv(widths[-1], 2 * widths[-1])
        self.up = nn.ModuleList(Up(each) for each in reversed(widths))
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = self.pool(skips[-1])
        x = self.bottom(x)
        for block in self.up:
            x = block(x, skips.pop())
        return self.head(x)


if __name__ == "__main__":
    t = trace(UNet(), spec("batch 3 h=64 w=64"))
    print(t)
    try:
        t.at(h=100)
    except GuardError as error:
        print(f"\nGuardError: {error}")
