"""transformers' DETR on a detection dataset, in float32 and one image at a time, as in its model card."""

import json
import sys

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, DetrForObjectDetection

from benchmarks.peers.detection_metrics import compute_average_precision
from keras_resnet.api.datasets import open_task_splits
from keras_resnet.config import pretrained_weights
from keras_resnet.utils import coco

processor = AutoImageProcessor.from_pretrained(pretrained_weights.DETR_CHECKPOINT.repository)
model = DetrForObjectDetection.from_pretrained(pretrained_weights.DETR_CHECKPOINT.repository).eval()
model = model.to(memory_format=torch.channels_last)
split = open_task_splits(sys.argv[1], is_for_training=False).get_evaluation_split()
samples, detections = split.samples, []
with torch.inference_mode():
    for sample in samples:
        outputs = model(**processor(Image.open(sample.path).convert("RGB"), return_tensors="pt"))
        (result,) = processor.post_process_object_detection(outputs, 0.0, [sample.size])
        is_class = np.isin(result["labels"], coco.COCO_CATEGORY_IDS)
        boxes, scores, ids = (result[name].numpy()[is_class] for name in ("boxes", "scores", "labels"))
        detections.append((boxes, scores, np.searchsorted(coco.COCO_CATEGORY_IDS, ids)))
print(json.dumps(compute_average_precision(samples, detections, coco.COCO_CLASS_NAMES)))
