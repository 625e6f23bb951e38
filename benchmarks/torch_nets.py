"""Tuned PyTorch baselines: channels-last, bfloat16 autocast, a fused optimizer."""

import timm
import torch
from torch import nn
from torch.nn import functional


def _build_conv_norm(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


class _Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.added_channels = out_channels - in_channels
        self.branch = nn.Sequential(
            _build_conv_norm(in_channels, out_channels, 2 if self.added_channels else 1),
            nn.ReLU(True),
            _build_conv_norm(out_channels, out_channels),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shortcut = (
            functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added_channels))
            if self.added_channels
            else x
        )
        return self.branch(x).add_(shortcut).relu_()


def create_model(name: str, **options: object) -> nn.Module:
    if name in ("resnet20", "resnet110"):
        widths = [width for width in (16, 32, 64) for _ in range((int(name[6:]) - 2) // 6)]
        blocks = map(_Block, [16, *widths], widths)
        model = nn.Sequential(
            _build_conv_norm(3, 16),
            nn.ReLU(True),
            *blocks,
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(64, 10),
        )
    else:
        model = timm.create_model(name, **options)
    return model.to(memory_format=torch.channels_last)


def forward(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    with torch.autocast(images.device.type, torch.bfloat16):
        return model(images.contiguous(memory_format=torch.channels_last)).float()


def train_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    images: torch.Tensor,
    labels: torch.Tensor,
    smoothing: float = 0,
) -> None:
    optimizer.zero_grad()
    functional.cross_entropy(forward(model, images), labels, label_smoothing=smoothing).backward()
    optimizer.step()


@torch.inference_mode()
def compute_accuracy(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, batch_size: int) -> float:
    model.eval()
    predictions = torch.cat([forward(model, batch).argmax(1) for batch in images.split(batch_size)])
    model.train()
    return (predictions == labels).float().mean().item()
