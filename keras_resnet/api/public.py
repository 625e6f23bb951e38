"""The public names that need Keras. Importing this module registers the classes that saved models name."""

import keras

from keras_resnet.graph.introspection import (
    count_macs as count_macs,
    count_parameters as count_parameters,
    preprocessing_of as preprocessing_of,
)
from keras_resnet.models.loading import load as load
from keras_resnet.models.segmenters import DeepLabV3Plus as DeepLabV3Plus, UNet as UNet
from keras_resnet.models.zoo import (
    DenseNet as DenseNet,
    DenseNet121 as DenseNet121,
    DenseNet161 as DenseNet161,
    DenseNet169 as DenseNet169,
    DenseNet201 as DenseNet201,
    DenseNet264 as DenseNet264,
    DenseNetBC100 as DenseNetBC100,
    IResNet as IResNet,
    IResNet18 as IResNet18,
    IResNet34 as IResNet34,
    IResNet50 as IResNet50,
    IResNet101 as IResNet101,
    IResNet152 as IResNet152,
    IResNet200 as IResNet200,
    IResNet302 as IResNet302,
    IResNet404 as IResNet404,
    IResNet1001 as IResNet1001,
    Plain18 as Plain18,
    Plain20 as Plain20,
    Plain32 as Plain32,
    Plain34 as Plain34,
    Plain44 as Plain44,
    Plain56 as Plain56,
    Plain110 as Plain110,
    PooledResNet as PooledResNet,
    PooledResNet11 as PooledResNet11,
    PreActResNet as PreActResNet,
    PreActResNet18 as PreActResNet18,
    PreActResNet34 as PreActResNet34,
    PreActResNet50 as PreActResNet50,
    PreActResNet101 as PreActResNet101,
    PreActResNet110 as PreActResNet110,
    PreActResNet152 as PreActResNet152,
    PreActResNet164 as PreActResNet164,
    PreActResNet200 as PreActResNet200,
    PreActResNet1001 as PreActResNet1001,
    Res2Net as Res2Net,
    Res2Net50 as Res2Net50,
    Res2Net101 as Res2Net101,
    ResNet as ResNet,
    ResNet8 as ResNet8,
    ResNet18 as ResNet18,
    ResNet20 as ResNet20,
    ResNet32 as ResNet32,
    ResNet34 as ResNet34,
    ResNet44 as ResNet44,
    ResNet50 as ResNet50,
    ResNet56 as ResNet56,
    ResNet101 as ResNet101,
    ResNet110 as ResNet110,
    ResNet152 as ResNet152,
    ResNet200 as ResNet200,
    ResNet1202 as ResNet1202,
    ResNeXt29 as ResNeXt29,
    ResNeXt50 as ResNeXt50,
    ResNeXt101 as ResNeXt101,
    ResNeXt101_32x8d as ResNeXt101_32x8d,
    ResNeXt101_64x4d as ResNeXt101_64x4d,
    build as build,
    list_models as list_models,
)
from keras_resnet.utils.imagenet import (
    decode_predictions as decode_predictions,
    preprocess_input as preprocess_input,
)

# The builders run on any backend, and the rest on TensorFlow alone.
if keras.backend.backend() == "tensorflow":
    from keras_resnet.analysis.activations import (
        layer_responses as layer_responses,
        recompute_batch_norm as recompute_batch_norm,
    )
    from keras_resnet.analysis.gradcam import grad_cam as grad_cam
    from keras_resnet.api.embed import embed as embed
    from keras_resnet.api.evaluate import evaluate as evaluate
    from keras_resnet.api.export import export as export
    from keras_resnet.api.inspect import inspect_dataset as inspect_dataset
    from keras_resnet.api.predict import Predictor as Predictor, predict as predict
    from keras_resnet.api.train import train as train
    from keras_resnet.models.detectors.detr import Detr as Detr
    from keras_resnet.models.detectors.faster_rcnn import FasterRCNN as FasterRCNN
