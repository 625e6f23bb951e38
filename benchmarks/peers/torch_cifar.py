"""ResNet-20 for 10 epochs: one cycle to 0.2, Nesterov, decay 5e-4, label smoothing, images in memory."""

import json
import sys
import time

import torch
import torchvision

from benchmarks import torch_nets


def load_split(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    files = torchvision.datasets.ImageFolder(f"{sys.argv[1]}/{split}")
    images = torch.stack([torchvision.io.decode_image(path, "RGB") for path, _ in files.samples])
    return (images - 121.0) / 64, torch.tensor(files.targets)


torch.manual_seed(int(sys.argv[2]))
images, labels = load_split("train")
padded = torch.nn.functional.pad(images, [4] * 4).permute(0, 2, 3, 1).contiguous()
model, steps = torch_nets.create_model("resnet20"), len(images) // 128
optimizer = torch.optim.SGD(model.parameters(), 0.2, 0.9, weight_decay=5e-4, nesterov=True, fused=True)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, 10 * steps, cycle_momentum=False)
start = time.perf_counter()
for _ in range(10):
    for indices in torch.randperm(len(images))[: steps * 128].split(128):
        rows, columns = torch.randint(9, (2, 128, 1)) + torch.arange(32)
        columns = torch.where(torch.rand(128, 1) < 0.5, columns.flip(1), columns)
        crops = padded[indices[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
        torch_nets.train_step(model, optimizer, crops, labels[indices], smoothing=0.1)
        schedule.step()
print(
    json.dumps(
        {
            "seconds": time.perf_counter() - start,
            "top1": torch_nets.compute_accuracy(model, *load_split("test"), 250),
        }
    )
)
