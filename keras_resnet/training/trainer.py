"""The Keras model whose `fit` runs the training steps. It works around Keras's faults on multiple replicas:

- XLA compiles each replica's forward and backward pass; Keras would disable it.
- Steps are queued without waiting for their results; `steps_per_execution` would crash or overshoot.
- The optimizer receives summed gradients, so float16 overflow checks and clipping are equal on every replica.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_resnet.data.pipeline import Batch
from keras_resnet.data.tf_options import disable_autograph
from keras_resnet.layers.tf_kernels import is_cpu_only
from keras_resnet.training.compiled_metrics import METRIC_INPUT_KEYS
from keras_resnet.training.gradient_accumulation import compute_accumulation_steps, get_max_activation_bytes
from keras_resnet.training.learner import Learner, Objective
from keras_resnet.training.optimizer import RecipeOptimizer
from keras_resnet.training.strategy import Cluster
from keras_resnet.utils import cpu, internals
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Tensor

BatchMeans = dict[str, Tensor]  # the loss and any other scalar means to log
MetricInputs = dict[str, Tensor]  # the `METRIC_INPUT_KEYS` of one micro-batch


class Trainer(internals.NoSymbolicBuildModel):
    """Runs distributed training steps with gradient accumulation. Create it in the strategy's scope.

    `fit` calls `train_function`, which `TrainingLoop` sets to its wrapper around `take_step`.
    `batch_size` is the global batch size, over all replicas and accumulation steps.
    """

    def __init__(
        self,
        model: keras.Model,
        objective: Objective,
        optimizer: RecipeOptimizer,
        cluster: Cluster,
        batch_size: int,
        accumulation_steps: int = 1,
        use_xla: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.objective, self.cluster = model, objective, cluster
        self.batch_size, self.use_xla = batch_size, use_xla
        self.built = True
        self.compile(optimizer, jit_compile=False, auto_scale_loss=False)
        self.set_accumulation_steps(accumulation_steps)

    def set_accumulation_steps(self, accumulation_steps: int) -> None:
        """Sets the number of micro-batches per replica, and discards any partially accumulated gradients."""
        self.accumulation_steps = accumulation_steps
        # Each replica writes its own copy through the handle, so the copies are never synchronized.
        weights = self.optimizer.optimized_weights if accumulation_steps > 1 else []
        with self.cluster.strategy.scope():
            self._accumulators = [tf.Variable(tf.zeros(weight.shape), trainable=False) for weight in weights]
        self._accumulate_fn = self._build_distributed_fn(self._accumulate_gradients)
        self._update_fn = self._build_distributed_fn(self._update_weights)

    def take_step(self, iterator: Any, lr_factor: float) -> tuple[BatchMeans, list[MetricInputs]]:
        """Updates the weights once, from `accumulation_steps` micro-batches per replica.

        Args:
            iterator: The iterator of a distributed dataset of micro-batches.
            lr_factor: The multiplier of the recipe's learning rates.

        Returns:
            The means over the global batch, and the compiled metrics' inputs for each local micro-batch.
        """
        cpu.set_malloc_thresholds()
        outputs = [self._accumulate_fn(iterator) for _ in range(self.accumulation_steps - 1)]
        partial_means = [means for means, _ in outputs]
        outputs.append(self._update_fn(iterator, tf.constant(lr_factor, tf.float32), partial_means))
        get_local_results = self.cluster.strategy.experimental_local_results
        metric_inputs = [batch for _, inputs in outputs if inputs for batch in get_local_results(inputs)]
        return get_local_results(outputs[-1][0])[0], metric_inputs

    def _build_distributed_fn(self, replica_fn: Callable[..., Any]) -> Callable[..., Any]:
        unconverted_fn = disable_autograph(replica_fn)

        def run_on_replicas(iterator: Any, *arguments: Tensor) -> Any:
            return self.cluster.strategy.run(unconverted_fn, (next(iterator), *arguments))

        return tf.function(run_on_replicas, autograph=False)

    def _compute_gradients(self, batch: Batch) -> tuple[list[Tensor], BatchMeans, MetricInputs]:
        def run_forward_backward(batch: Batch) -> tuple[list[Tensor], BatchMeans, MetricInputs]:
            with tf.GradientTape() as tape:
                means = self.objective(batch)
                metric_inputs = {key: means.pop(key) for key in METRIC_INPUT_KEYS if key in means}
                means["loss"] += sum(tf.cast(penalty, tf.float32) for penalty in self.model.losses)
                # Micro-batches may differ in size, so each is weighted by its fraction of the global batch.
                fraction = tf.cast(tf.shape(batch["image"])[0], tf.float32) / self.batch_size
                means = {name: fraction * mean for name, mean in means.items()}
                loss = means["loss"] * self.optimizer.loss_scale
            variables = [weight.value for weight in self.optimizer.optimized_weights]
            gradients = tape.gradient(loss, variables, unconnected_gradients="zero")
            dense_gradients = list(map(tf.convert_to_tensor, gradients))  # those of an embedding are sparse
            return dense_gradients, means, metric_inputs

        if self.use_xla:
            return tf.function(run_forward_backward, jit_compile=True, autograph=False)(batch)
        return run_forward_backward(batch)

    def _accumulate_gradients(self, batch: Batch) -> tuple[BatchMeans, MetricInputs]:
        gradients, means, metric_inputs = self._compute_gradients(batch)
        for accumulator, gradient in zip(self._accumulators, gradients, strict=True):
            tf.raw_ops.AssignAddVariableOp(resource=accumulator.handle, value=gradient)
        return means, metric_inputs

    def _update_weights(
        self, batch: Batch, lr_factor: Tensor, partial_means: list[BatchMeans]
    ) -> tuple[BatchMeans, MetricInputs]:
        gradients, means, metric_inputs = self._compute_gradients(batch)
        for index, accumulator in enumerate(self._accumulators):
            gradients[index] += accumulator
            tf.raw_ops.AssignVariableOp(resource=accumulator.handle, value=tf.zeros(accumulator.shape))
        means = {name: tf.add_n([terms[name] for terms in (means, *partial_means)]) for name in means}
        gradients, means = self.cluster.sum_over_replicas((gradients, means))
        # On a GPU the update waits for all gradients, so that a step that runs out of memory can be repeated.
        with tf.control_dependencies([] if is_cpu_only() else [tf.group(gradients)]):
            is_applied = self.optimizer.update_weights(gradients, lr_factor)
        return {**means, "taken": tf.cast(is_applied, tf.float32)}, metric_inputs


def build_trainer(
    learner: Learner, optimizer: RecipeOptimizer, cluster: Cluster, batch_size: int, accumulate: int | None
) -> Trainer:
    """Builds the learner's model, the optimizer's slots and their `Trainer`, all in the strategy's scope.

    `accumulate` is the number of gradient accumulation steps, or None for the fewest that fit in memory.
    """
    replica_batch_size = batch_size // cluster.replica_count
    if accumulate is not None and not 1 <= accumulate <= replica_batch_size:
        raise InputError(
            f"--accumulate must be from 1 to the per-replica batch size ({replica_batch_size}), not {accumulate}."
        )
    # Synchronized batch norm needs the same number of micro-batches on all workers.
    max_activation_bytes = cluster.broadcast_from_chief(get_max_activation_bytes())
    with cluster.strategy.scope():
        learner.build()
        model = learner.model
        if not model.trainable_weights:
            raise InputError(f"{model.name} has no trainable weights. Unfreeze some of its layers.")
        optimizer.add_slots(model, learner.pretrained_variables)
        if accumulate is None:
            bytes_per_image = learner.activation_count * tf.as_dtype(optimizer.precision).size
            accumulate = compute_accumulation_steps(replica_batch_size, bytes_per_image, max_activation_bytes)
        # XLA is slower on the CPU, and cannot compile synchronized batch norm.
        layers = internals.flatten_layers(model)
        has_sync_norm = any(getattr(layer, "synchronized", False) for layer in layers)
        use_xla = learner.supports_xla and not is_cpu_only() and not has_sync_norm
        objective = learner.build_objective(optimizer.precision)
        return Trainer(model, objective, optimizer, cluster, batch_size, accumulate, use_xla)
