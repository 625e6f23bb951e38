"""The table of pretrained checkpoints on huggingface.co. Accuracies are those that timm and torchvision publish."""

from dataclasses import dataclass, field
from typing import Any

from keras_resnet.config.preprocessing import Preprocessing

_APACHE, _BSD = "Apache-2.0", "BSD-3-Clause"
_RES2NET_LICENSE = "unknown; the authors' repository is CC BY-NC-SA 4.0, so assume non-commercial use only"


@dataclass(frozen=True)
class Checkpoint:
    """A pretrained checkpoint, with its license, evaluation preprocessing and ImageNet top-1 accuracy in percent.

    `model` and `options` specify the architecture, including what tensor shapes do not show, such as strides.
    """

    name: str
    model: str
    license: str
    resize: int
    interpolation: str
    top1: float | None = None
    options: dict[str, Any] = field(default_factory=dict)
    detector_repository: str | None = None  # the repository of the detector whose backbone this is

    @property
    def repository(self) -> str:
        """The Hugging Face repository to download from."""
        return self.detector_repository or f"timm/{self.name}"

    @property
    def has_open_license(self) -> bool:
        """Whether the license permits commercial use."""
        return self.license in (_APACHE, _BSD)

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing with which the checkpoint was evaluated."""
        return Preprocessing(resize=self.resize, interpolation=self.interpolation)


_RESNET_D_OPTIONS = {"stem": "deep", "shortcut": "D"}
_SE_OPTIONS = {"se_ratio": 1 / 16}

# weights="imagenet" selects the first row that has an open license and matches the model and its options.
_IMAGENET_CHECKPOINTS = (
    Checkpoint("resnet18.a1_in1k", "resnet18", _APACHE, 235, "bicubic", 71.5),
    Checkpoint("resnet18.tv_in1k", "resnet18", _BSD, 256, "bilinear", 69.8),
    Checkpoint("resnet18d.ra2_in1k", "resnet18", _APACHE, 256, "bicubic", options=_RESNET_D_OPTIONS),
    Checkpoint("resnet34.a1_in1k", "resnet34", _APACHE, 235, "bicubic", 76.4),
    Checkpoint("resnet34.tv_in1k", "resnet34", _BSD, 256, "bilinear", 73.3),
    Checkpoint("resnet34d.ra2_in1k", "resnet34", _APACHE, 256, "bicubic", options=_RESNET_D_OPTIONS),
    Checkpoint("resnet50.a1_in1k", "resnet50", _APACHE, 235, "bicubic", 80.4),
    Checkpoint("resnet50.tv_in1k", "resnet50", _BSD, 256, "bilinear", 76.2),
    Checkpoint("resnet50d.a1_in1k", "resnet50", _APACHE, 235, "bicubic", options=_RESNET_D_OPTIONS),
    Checkpoint("seresnet50.a1_in1k", "resnet50", _APACHE, 235, "bicubic", options=_SE_OPTIONS),
    Checkpoint("resnet101.a1_in1k", "resnet101", _APACHE, 235, "bicubic", 81.5),
    Checkpoint("resnet101.tv_in1k", "resnet101", _BSD, 256, "bilinear", 77.4),
    Checkpoint("resnet152.a1_in1k", "resnet152", _APACHE, 235, "bicubic", 82.0),
    Checkpoint("resnet152.tv_in1k", "resnet152", _BSD, 256, "bilinear", 78.3),
    Checkpoint("resnext50_32x4d.a1_in1k", "resnext50", _APACHE, 235, "bicubic", 80.5),
    Checkpoint("resnext50_32x4d.tv_in1k", "resnext50", _BSD, 256, "bilinear", 77.6),
    Checkpoint("seresnext50_32x4d.racm_in1k", "resnext50", _APACHE, 256, "bicubic", options=_SE_OPTIONS),
    Checkpoint("resnext101_32x4d.gluon_in1k", "resnext101", _APACHE, 256, "bicubic"),
    Checkpoint("resnext101_32x8d.tv_in1k", "resnext101_32x8d", _BSD, 256, "bilinear", 79.3),
    Checkpoint("resnext101_64x4d.tv_in1k", "resnext101_64x4d", _BSD, 256, "bilinear", 83.2),
    Checkpoint("densenet121.ra_in1k", "densenet121", _APACHE, 256, "bicubic", 75.6),
    Checkpoint("densenet121.tv_in1k", "densenet121", _APACHE, 256, "bicubic", 74.4),
    Checkpoint("densenet161.tv_in1k", "densenet161", _APACHE, 256, "bicubic", 77.1),
    Checkpoint("densenet169.tv_in1k", "densenet169", _APACHE, 256, "bicubic", 75.6),
    Checkpoint("densenet201.tv_in1k", "densenet201", _APACHE, 256, "bicubic", 76.9),
    Checkpoint("res2net50_26w_4s.in1k", "res2net50", _RES2NET_LICENSE, 256, "bilinear", 78.0),
    Checkpoint("res2net101_26w_4s.in1k", "res2net101", _RES2NET_LICENSE, 256, "bilinear"),
)
DETR_NAME = "detr-resnet50"
DETR_CHECKPOINT = Checkpoint(
    "resnet50.detr_coco", "resnet50", _APACHE, 256, "bilinear", detector_repository="facebook/detr-resnet-50"
)
CHECKPOINTS = {row.name: row for row in (*_IMAGENET_CHECKPOINTS, DETR_CHECKPOINT)}
# The revision at which each checkpoint is downloaded. One that is not listed comes from its main branch.
CHECKPOINT_REVISIONS = {
    "resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "resnet34.a1_in1k": "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    "resnet34.tv_in1k": "1b7b21cca82ff974d341713f777bf740c2db38c4",
    "resnet34d.ra2_in1k": "a5413743ca8b64733faaab21d68820b410c66acb",
    "resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "densenet121.ra_in1k": "92007b6200e0b4a4fe68cb4e3947022a928aaaae",
    "densenet121.tv_in1k": "f0d0f2698a02cb133b09d48396db6e1e46fe9f3b",
    "densenet201.tv_in1k": "8d2e0f14ef7363343a1a15d6535db01e161ab3a9",
    "resnet50.detr_coco": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
}


def list_open_license_checkpoints(model: str) -> list[Checkpoint]:
    """Returns the ImageNet checkpoints of `model` that have an open license, in order of preference."""
    return [row for row in _IMAGENET_CHECKPOINTS if row.model == model and row.has_open_license]
