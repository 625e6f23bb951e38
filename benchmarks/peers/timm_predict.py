import sys

import timm
import torch
import torchvision

from benchmarks import torch_nets

model = torch_nets.create_model("resnet50.a1_in1k", pretrained=True).eval()
files = torchvision.datasets.ImageFolder(
    sys.argv[1], timm.data.create_transform(**timm.data.resolve_model_data_config(model))
)
with torch.inference_mode():
    for images, _ in torch.utils.data.DataLoader(files, 8):
        print(model(images.contiguous(memory_format=torch.channels_last)).softmax(1).topk(5).indices.tolist())
