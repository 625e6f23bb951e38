"""Pins the behavior of each private API that internals.py wraps, and checks that no other module uses one."""

import ast
import re
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import REPOSITORY_ROOT, require_precision, start_python, wait_for_process
from keras import layers

from keras_resnet.utils import internals

PRIVATE_MODULE_PATTERN = re.compile(
    r"keras\.src\b|tensorflow\.python\b|tensorflow_datasets\.core\.utils\b|.*\._[a-z]"
)
NAMED_TUPLE_ATTRIBUTES = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return name == "__internal__" or (name.startswith("_") and not name.endswith("__"))


def collect_defined_names(nodes):
    """Returns the names of the functions, variables and `self` attributes that the AST `nodes` define."""
    names = set()
    for node in nodes:
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
            ):
                names.add(name)
    return names


def find_private_names(source):
    """Returns the private names that the module `source` uses but does not define."""
    nodes = list(ast.walk(ast.parse(source)))
    allowed_names = NAMED_TUPLE_ATTRIBUTES | collect_defined_names(nodes)
    private_names = []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            private_names += filter(
                PRIVATE_MODULE_PATTERN.match, (prefix + alias.name for alias in node.names)
            )
        elif isinstance(node, ast.Attribute):
            is_private_module = ast.unparse(node) in ("keras.src", "tf.python")
            if is_private_module or (is_private(node.attr) and node.attr not in allowed_names):
                private_names.append(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            name_argument = node.args[1]
            if isinstance(name_argument, ast.Constant) and is_private(name_argument.value):
                private_names.append(name_argument.value)
    return [name for name in private_names if name != "_exit"]  # `os._exit` is a public API


@pytest.mark.parametrize(
    "source",
    [
        "from keras.src import ops",
        "from keras import src",
        "import tensorflow.python.eager",
        "tf.__internal__.tracking",
        "keras.src.Layer",
        "getattr(x, '_keras_logits', None)",
        "self._trainable",
        "layer._trainable = False",
    ],
)
def test_private_name_is_detected(source):
    assert find_private_names(source)


@pytest.mark.slow
def test_other_modules_use_no_private_names():
    names_by_path = {
        path: find_private_names(path.read_text())
        for path in (REPOSITORY_ROOT / "keras_resnet").rglob("*.py")
        if path.name != "internals.py"
    }
    assert {path: names for path, names in names_by_path.items() if names} == {}


def test_private_attributes_are_read_without_default():
    assert not re.search(r"\b(getattr|hasattr)\(", Path(internals.__file__).read_text())


@pytest.fixture
def sequential_model():
    model = keras.Sequential([layers.Dense(4), layers.Dropout(0.5)])
    model.build((None, 2))
    return model


def test_unbuilt_sequential_has_no_functional_model():
    model = keras.Sequential([layers.Dense(4), layers.Dropout(0.5)])
    assert internals.get_functional_model(model) is None


def test_built_sequential_has_functional_model(sequential_model):
    assert type(internals.get_functional_model(sequential_model)) is internals.Functional


def test_nodes_are_sorted_topologically(sequential_model):
    nodes = internals.list_sorted_nodes(internals.get_functional_model(sequential_model))
    assert [node.operation for node in nodes[1:]] == sequential_model.layers


def test_producer_of_output_is_last_layer(sequential_model):
    output = internals.get_functional_model(sequential_model).outputs[0]
    assert internals.get_producer_node(output).operation is sequential_model.layers[-1]


def test_producer_of_split_tensor_is_split_operation(sequential_model):
    output = internals.get_functional_model(sequential_model).outputs[0]
    first_half, _ = keras.ops.split(output, 2, axis=-1)
    assert type(internals.get_producer_node(first_half).operation) is internals.Split


def test_flatten_layers_includes_nested_layers(sequential_model):
    assert sequential_model.layers[0] in internals.flatten_layers(keras.Sequential([sequential_model]))


@pytest.mark.parametrize(("layer", "expected"), [(layers.Dropout(0.5), True), (layers.ReLU(), False)])
def test_training_argument_is_detected(layer, expected):
    assert internals.has_training_arg(layer) == expected


def test_softmax_output_references_its_logits():
    logits = tf.constant([[0.0, 50.0]])
    probabilities = keras.activations.softmax(logits)
    assert internals.has_keras_logits(probabilities)
    assert internals.get_keras_logits(probabilities) is logits


def test_cross_entropy_uses_attached_logits():
    logits = tf.constant([[0.0, 50.0]])
    probabilities = tf.constant(keras.activations.softmax(logits).numpy())
    assert not internals.has_keras_logits(probabilities)
    internals.set_keras_logits(probabilities, logits)
    losses = keras.losses.sparse_categorical_crossentropy(np.zeros(1), probabilities)
    assert float(losses[0]) == pytest.approx(50)


def test_disable_autocast_keeps_variable_dtype():
    dtypes = {}

    class DtypeRecorder(layers.Dense):
        def call(self, x):
            with internals.disable_autocast():
                dtypes["disabled"] = self.kernel.value.dtype
            dtypes["enabled"] = self.kernel.value.dtype
            return x

    DtypeRecorder(1, dtype="mixed_bfloat16")(tf.ones((1, 1)))
    assert dtypes == {"enabled": tf.bfloat16, "disabled": tf.float32}


def test_stateless_scope_is_detected():
    assert not internals.in_stateless_scope()
    with keras.StatelessScope():
        assert internals.in_stateless_scope()


def test_recording_tape_is_detected():
    assert not internals.is_tape_recording()
    with tf.GradientTape():
        assert internals.is_tape_recording()


def test_layer_losses_accumulate_only_within_call_context():
    layer = layers.ActivityRegularization(l1=1)
    for _ in range(2):
        with internals.open_call_context([layer]):
            layer(layer(tf.ones((1, 1))))
        assert len(layer.losses) == 2
    layer(tf.ones((1, 1)))
    assert len(layer.losses) == 1


def test_only_cloning_sets_cloned_from():
    inputs = keras.Input((None, 2))
    model = internals.CloneTrackingModel(inputs, layers.ReLU()(inputs))
    assert keras.models.clone_model(model).outputs[0].cloned_from is model
    assert not hasattr(model(keras.Input((3, 2))), "cloned_from")


def test_assignment_updates_replaced_backend_variable():
    variable, backend_variable = keras.Variable([1.0]), tf.Variable([2.0])
    internals.set_backend_variable(variable, backend_variable)
    variable.assign([3.0])
    assert backend_variable.numpy() == [3.0]


@pytest.mark.parametrize(
    ("base_class", "is_build_expected"), [(keras.Model, True), (internals.NoSymbolicBuildModel, False)]
)
def test_override_disables_symbolic_build_in_fit(base_class, is_build_expected):
    call_inputs = []

    class CallRecorder(base_class):
        def call(self, x):
            call_inputs.append(x)
            return x

        def train_step(self, data):
            return {"loss": tf.constant(0.0)}

    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        model = CallRecorder()
        model.compile(loss="mse")
    model.fit(np.ones((2, 1)), np.ones((2, 1)), verbose=0)
    assert bool(call_inputs) == is_build_expected


@pytest.mark.parametrize("is_traced", [False, True])
def test_tape_uses_custom_gradient(is_traced):
    def compute_value_and_gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            (y,) = internals.call_with_custom_gradient(lambda: [2 * x], [x], lambda dy: [7 * dy])
        return y, tape.gradient(y, x)

    function = tf.function(compute_value_and_gradient) if is_traced else compute_value_and_gradient
    value, gradient = function(tf.constant(1.0))
    assert float(value) == 2
    assert float(gradient) == 7


@pytest.mark.slow
@pytest.mark.parametrize("value", ["0", "1"])
def test_is_onednn_enabled_follows_environment_variable(value):
    script = f"from keras_resnet.utils import internals; assert internals.is_onednn_enabled() == {value}"
    wait_for_process(start_python("-c", script, TF_ENABLE_ONEDNN_OPTS=value))


@pytest.fixture
def reloaded_module(tmp_path):
    """Saves and loads an `AutoTrackable` with one variable, and a function that negates it with a raw op."""
    module = internals.create_autotrackable()
    module.variables = module.trainable_variables = [tf.Variable(2.0)]
    module.negate = tf.function(lambda: internals.apply_raw_op("Neg", x=module.variables[0]).outputs[0], [])
    tf.saved_model.save(module, tmp_path)
    return tf.saved_model.load(tmp_path)


def test_raw_op_runs_in_saved_model(reloaded_module):
    assert float(reloaded_module.negate()) == -2


def test_autotrackable_saves_trainable_variables(reloaded_module):
    assert len(reloaded_module.trainable_variables) == 1


def test_onednn_convolution_matches_conv2d():
    require_precision("bfloat16")
    inputs = tf.random.normal([1, 5, 5, 2])
    kernel = tf.random.normal([3, 3, 2, 4])
    bias = tf.random.normal([4])
    conv_options = {"strides": [1] * 4, "dilations": [1] * 4, "padding": "SAME", "explicit_paddings": []}
    fusion_options = {"args": [bias], "num_args": 1, "fused_ops": ["BiasAdd", "Relu"]}

    @tf.function
    def convolve(x):
        return internals.apply_onednn_convolution(input=x, filter=kernel, **fusion_options, **conv_options)

    expected = tf.nn.relu(tf.nn.conv2d(inputs, kernel, 1, "SAME") + bias)
    np.testing.assert_allclose(convolve(inputs), expected, atol=1e-4)


def test_disable_tfds_gcs_prevents_bucket_lookup(monkeypatch):
    from tensorflow_datasets.core.utils import gcs_utils

    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", False)
    monkeypatch.setattr(gcs_utils, "gcs_path", mock.MagicMock())
    monkeypatch.setattr(gcs_utils, "exists", lambda path: True)
    assert gcs_utils.gcs_dataset_info_path("datasets") is not None
    internals.disable_tfds_gcs()
    assert gcs_utils.gcs_dataset_info_path("datasets") is None
