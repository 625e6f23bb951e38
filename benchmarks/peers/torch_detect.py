"""torchvision's Faster R-CNN: ResNet-18 FPN, shorter side 320, batch 2, 128 regions, one cycle to 0.01."""

import json
import sys
import time

import safetensors.torch
import torch
import torchvision
from torchvision.models.detection import FasterRCNN, backbone_utils

from benchmarks.peers.detection_metrics import compute_average_precision
from keras_resnet.api.datasets import open_task_splits
from keras_resnet.models.weights.sources import fetch_checkpoint

EPOCHS = 3
torch.manual_seed(int(sys.argv[3]))
training, validation = open_task_splits(sys.argv[1]).get_train_val_splits()
class_names = list(training.class_names)


def load_example(sample):
    boxes = torch.tensor([annotation.box for annotation in sample.objects]).reshape(-1, 4)
    labels = torch.tensor(
        [class_names.index(annotation.name) + 1 for annotation in sample.objects], dtype=torch.int64
    )
    return torchvision.io.decode_image(sample.path, "RGB") / 255, {"boxes": boxes, "labels": labels}


body = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d)
body.load_state_dict(safetensors.torch.load_file(fetch_checkpoint("resnet18.a1_in1k")))
pyramid = backbone_utils._resnet_fpn_extractor(body, trainable_layers=3)
model = FasterRCNN(pyramid, len(class_names) + 1, 320, 640, box_batch_size_per_image=128).to(
    memory_format=torch.channels_last
)
examples = list(map(load_example, training.samples))
optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.01, 0.9, weight_decay=1e-4)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * (len(examples) // 2))
start = time.perf_counter()
for _ in range(EPOCHS):
    for pair in torch.randperm(len(examples))[: len(examples) // 2 * 2].split(2):
        with torch.autocast("cpu", torch.bfloat16, enabled=sys.argv[2] == "bfloat16"):
            losses = model(*zip(*(examples[index] for index in pair), strict=True))
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        schedule.step()
seconds = time.perf_counter() - start
with torch.inference_mode():
    outputs = [model.eval()([load_example(sample)[0]])[0] for sample in validation.samples]
detections = [
    (output["boxes"].numpy(), output["scores"].numpy(), output["labels"].numpy() - 1) for output in outputs
]
print(
    json.dumps({"seconds": seconds, **compute_average_precision(validation.samples, detections, class_names)})
)
