"""segmentation_models_pytorch's U-Net on ResNet-18, with the images held in memory."""

import json
import sys

import numpy as np
import segmentation_models_pytorch as smp
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional

from benchmarks import torch_nets
from keras_resnet.data.loading import DataOptions, open_raw_splits
from keras_resnet.models.weights.sources import fetch_checkpoint

EPOCHS, BATCH, CROP_SIZE, IGNORE_INDEX = 10, 4, 256, 255
MEAN, STD = (
    255 * torch.tensor(values)[:, None, None] for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
)


def read_pairs(manifest) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [
        (
            torch.tensor(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1),
            torch.tensor(mask.load_class_indices()),
        )
        for path, mask in zip(manifest.paths, manifest.labels, strict=True)
    ]


def crop_pair(image: torch.Tensor, mask: torch.Tensor, crop_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    top, left = (int(torch.randint(length - crop_size + 1, ())) for length in mask.shape)
    pair = tuple(values[..., top : top + crop_size, left : left + crop_size] for values in (image, mask))
    return tuple(values.flip(-1) for values in pair) if torch.rand(()) < 0.5 else pair


def compute_logits(images: torch.Tensor) -> torch.Tensor:
    height, width = images.shape[2:]
    padded = functional.pad((images - MEAN) / STD, (0, -width % 32, 0, -height % 32))
    return torch_nets.forward(model, padded)[..., :height, :width]


torch.manual_seed(int(sys.argv[2]))
training, validation = open_raw_splits(sys.argv[1], DataOptions()).get_train_val_splits()
pairs, class_count = read_pairs(training), len(training.class_names)
crop_size = min(CROP_SIZE, *(min(mask.shape) for _, mask in pairs))
model = smp.Unet("resnet18", encoder_weights=None, classes=class_count)
model.encoder.load_state_dict(load_file(fetch_checkpoint("resnet18.a1_in1k")))
model = model.to(memory_format=torch.channels_last)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
steps = len(pairs) // BATCH
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, EPOCHS * steps)
dice = smp.losses.DiceLoss("multiclass", ignore_index=IGNORE_INDEX)
for _ in range(EPOCHS):
    for batch in torch.randperm(len(pairs)).split(BATCH)[:steps]:
        images, masks = map(
            torch.stack, zip(*(crop_pair(*pairs[index], crop_size) for index in batch), strict=True)
        )
        logits, masks = compute_logits(images).contiguous(), masks.long()
        optimizer.zero_grad()
        (functional.cross_entropy(logits, masks, ignore_index=IGNORE_INDEX) + dice(logits, masks)).backward()
        optimizer.step()
        schedule.step()

model.eval()
confusion = torch.zeros(class_count**2)
with torch.inference_mode():
    for image, mask in read_pairs(validation):
        cells = (mask.long() * class_count + compute_logits(image[None])[0].argmax(0))[mask != IGNORE_INDEX]
        confusion += cells.bincount(minlength=class_count**2)
confusion = confusion.view(class_count, class_count)
iou = confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())
print(json.dumps({"miou": iou.nanmean().item()}))
