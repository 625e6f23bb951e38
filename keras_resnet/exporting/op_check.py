"""Checks that a SavedModel uses only ops that a stock TF Serving can run."""

from pathlib import Path

from tensorflow.core.protobuf import saved_model_pb2

from keras_resnet.utils.errors import InputError, format_truncated

# Core ops that also exist in TensorFlow 2.20, the runtime of the oldest supported server. A test verifies that.
ALLOWED_SERVING_OPS = frozenset(
    "Abs Add AddN AddV2 All Any ArgMax AsString Assert AssignVariableOp AvgPool BatchMatMulV2 BatchToSpaceND "
    "BiasAdd Bitcast BitwiseAnd BitwiseXor BroadcastTo Case Cast Ceil ConcatV2 Const Conv2D CropAndResize "
    "DecodeImage DecodeJpeg DecodePaddedRaw DepthwiseConv2dNative DisableCopyOnRead DivNoNan DynamicStitch "
    "Einsum Elu EncodePng EnsureShape Equal Erf Erfc Exp ExpandDims ExtractJpegShape Fill Floor FloorDiv "
    "FloorMod FusedBatchNormV3 GatherNd GatherV2 Greater GreaterEqual Identity IdentityN If LeakyRelu Less "
    "LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr MatMul Max MaxPool Maximum Mean "
    "MergeV2Checkpoints Min Minimum Mul Neg NoOp NonMaxSuppressionV3 NotEqual Pack Pad PadV2 PartitionedCall "
    "Placeholder Pow Prod QuantizedAvgPool QuantizedConv2D QuantizedMaxPool Range Rank ReadFile "
    "ReadVariableOp RealDiv Reciprocal ReduceJoin Relu Relu6 Reshape ResizeBilinear ResizeNearestNeighbor "
    "RestoreV2 ReverseV2 RightShift Rint Round Rsqrt SaveV2 ScaleAndTranslate Select SelectV2 Selu Shape "
    "ShardedFilename Sigmoid Sin Size Slice Softmax Softplus SpaceToBatchND Split SplitV Sqrt Square "
    "SquaredDifference Squeeze StatefulPartitionedCall StatelessCase StatelessIf StatelessWhile "
    "StaticRegexFullMatch StopGradient StridedSlice StringJoin StringLength StringSplitV2 Sub Substr Sum "
    "Tanh TensorListConcatV2 TensorListFromTensor TensorListGetItem TensorListReserve TensorListSetItem "
    "TensorListStack Tile TopKV2 Transpose Unpack VarHandleOp VarIsInitializedOp Where While ZerosLike "
    "_FusedQuantizedConv2D _FusedQuantizedDepthwiseConv2D _MklNativeFusedConv2D".split()
)


def check_serving_ops(version_directory: Path) -> None:
    """Raises an InputError if the SavedModel has an op outside `ALLOWED_SERVING_OPS` or requires XLA."""
    saved_model = saved_model_pb2.SavedModel.FromString((version_directory / "saved_model.pb").read_bytes())
    graph = saved_model.meta_graphs[0].graph_def
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    unsupported = {node.op for node in nodes} - ALLOWED_SERVING_OPS
    attribute_maps = (proto.attr for proto in (*nodes, *graph.library.function))
    if any("_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b for attrs in attribute_maps):
        unsupported.add("XLA compilation")
    if unsupported:
        raise InputError(
            f"The model uses {format_truncated(sorted(unsupported), 10)}, which a stock TF Serving may not run. "
            "Replace the layers that use them. Nothing was published."
        )
