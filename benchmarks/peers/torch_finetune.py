"""A tuned PyTorch script that fine-tunes ResNet-18 on class directories, with the images held in memory."""

import json
import sys
from pathlib import Path

import torch
import torchvision
from torchvision.transforms import v2

from benchmarks import torch_nets
from keras_resnet.models.weights.sources import fetch_checkpoint

EPOCHS, BATCH, IMAGE_SIZE = 10, 32, 224
MEAN, STD = (
    255 * torch.tensor(values)[:, None, None] for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
)


def read_split(directory: Path, class_names: list[str]) -> tuple[list[torch.Tensor], torch.Tensor]:
    dataset = torchvision.datasets.ImageFolder(directory)
    labels = [class_names.index(dataset.classes[label]) for label in dataset.targets]
    return [v2.functional.pil_to_tensor(image) for image, _ in dataset], torch.tensor(labels)


def normalize_images(images: list[torch.Tensor]) -> torch.Tensor:
    return (torch.stack(images).contiguous(memory_format=torch.channels_last) - MEAN) / STD


directory = Path(sys.argv[1])
torch.manual_seed(int(sys.argv[2]))
class_names = sorted(path.name for path in (directory / "train").iterdir())
images, labels = read_split(directory / "train", class_names)
augment = v2.Compose([v2.RandomResizedCrop(IMAGE_SIZE, (0.5, 1)), v2.RandomHorizontalFlip()])
model = torch_nets.create_model("resnet18", checkpoint_path=str(fetch_checkpoint("resnet18.tv_in1k")))
model.reset_classifier(len(class_names))
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01, fused=True)
steps = len(images) // BATCH
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-4, EPOCHS * steps, pct_start=0.2)
for _ in range(EPOCHS):
    for batch in torch.randperm(len(images)).split(BATCH)[:steps]:
        crops = normalize_images([augment(images[index]) for index in batch])
        torch_nets.train_step(model, optimizer, crops, labels[batch], smoothing=0.1)
        schedule.step()

images, labels = read_split(directory / ("test" if (directory / "test").is_dir() else "val"), class_names)
center_crop = v2.Compose([v2.Resize(256), v2.CenterCrop(IMAGE_SIZE)])
print(
    json.dumps(
        {
            "top1": torch_nets.compute_accuracy(
                model, normalize_images(list(map(center_crop, images))), labels, BATCH
            )
        }
    )
)
