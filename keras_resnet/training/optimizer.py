"""SGD, AdamW and Muon with loss scaling, gradient clipping and EMA, using one fused op per variable.

Each replica applies the same summed gradients to its own copy, so clipping and the overflow check see the
global batch. Keras's optimizers do both per replica, which corrupts float16 runs.
"""

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_resnet.config.recipe import Optimizer
from keras_resnet.utils.types import Tensor

_INITIAL_LOSS_SCALE, _LOSS_SCALE_GROWTH_STEPS = 2.0**15, 2000
_ADAM_BETA2 = 0.999


def _assign_local_variable(variable: Any, value: Tensor) -> None:
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def _subtract_scaled(variable: Any, factor: Tensor, value: Tensor) -> None:
    tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=factor, delta=value)


def apply_newton_schulz(matrices: Tensor, dtype: str) -> Tensor:
    """Returns `matrices` (count, rows, columns) approximately orthogonalized, as in Muon. Computes in `dtype`."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices * tf.math.rsqrt(tf.reduce_sum(tf.square(matrices), [1, 2], keepdims=True) + 1e-20)
    x = tf.cast(x, dtype)
    for _ in range(3):
        gram = tf.matmul(x, x, transpose_a=is_tall, transpose_b=not is_tall)
        identity = tf.eye(gram.shape[-1], dtype=dtype)
        polynomial = tf.matmul(gram, 2.0315 * gram) - 4.775 * gram + 3.4445 * identity
        x = tf.matmul(x, polynomial) if is_tall else tf.matmul(polynomial, x)
    return tf.cast(x, tf.float32)


class RecipeOptimizer(keras.optimizers.Optimizer):
    """The optimizer that a recipe's `Optimizer` settings describe.

    Create it outside the strategy's scope, so that its learning rate is on the host. Call `add_slots` inside.
    """

    def __init__(self, spec: Optimizer, precision: str) -> None:
        with tf.device("CPU"):
            super().__init__(learning_rate=float(spec.rate), name=spec.kind)
        self.spec, self.precision = spec, precision

    def add_slots(self, model: Any, pretrained_variables: Sequence[Any]) -> None:
        """Creates the slot variables for `model`. `backbone_rate` applies to `pretrained_variables`."""
        self.optimized_weights = list(model.trainable_weights)
        float_weights = [weight for weight in model.weights if keras.backend.is_float_dtype(weight.dtype)]
        self.ema_tracked_weights = float_weights if self.spec.ema else []
        self._pretrained_ids = {id(weight) for weight in pretrained_variables}
        self.weights_by_slot = {"momentum": self.optimized_weights, "average": self.ema_tracked_weights}
        if self.spec.kind == "adamw":
            self.weights_by_slot["variance"] = self.optimized_weights
        self._slots = {
            f"{kind}/{id(weight)}": tf.Variable(tf.zeros(weight.shape), trainable=False)
            for kind, weights in self.weights_by_slot.items()
            for weight in weights
        }
        initial_scale = _INITIAL_LOSS_SCALE if self.precision == "float16" else 1.0
        self.loss_scale = tf.Variable(initial_scale, trainable=False)
        self.update_count = tf.Variable(0.0, trainable=False)

    def get_slot(self, kind: str, weight: Any) -> Any:
        """Returns the "momentum", "variance" or "average" (EMA) variable of `weight`."""
        return self._slots[f"{kind}/{id(weight)}"]

    def assign_ema_weights(self) -> None:
        """Overwrites the model's weights with their exponential moving averages, if EMA is enabled."""
        for weight in self.ema_tracked_weights:
            weight.assign(self.get_slot("average", weight).numpy())

    @contextlib.contextmanager
    def use_ema_weights(self) -> Iterator[None]:
        """Swaps in the EMA weights for the duration of the context."""
        original_values = [weight.numpy() for weight in self.ema_tracked_weights]
        self.assign_ema_weights()
        yield
        for weight, value in zip(self.ema_tracked_weights, original_values, strict=True):
            weight.assign(value)

    def update_weights(self, gradients: list[Tensor], lr_factor: Tensor) -> Tensor:
        """Applies the loss-scaled `gradients` of the global batch. Call it on each replica.

        Returns:
            A boolean scalar that is false if the update was skipped because float16 gradients overflowed.
        """
        if self.precision != "float16":
            return self._apply_unscaled_gradients(gradients, lr_factor)
        scale = tf.identity(self.loss_scale)
        is_finite = tf.math.is_finite(tf.add_n([tf.reduce_sum(gradient) for gradient in gradients]))
        is_applied = tf.cond(
            is_finite,
            lambda: self._apply_unscaled_gradients([gradient / scale for gradient in gradients], lr_factor),
            lambda: False,
        )
        growth = tf.where(tf.identity(self.update_count) % _LOSS_SCALE_GROWTH_STEPS == 0, 2.0, 1.0)
        _assign_local_variable(self.loss_scale, scale * tf.where(is_finite, growth, 0.5))
        return is_applied

    def _apply_unscaled_gradients(self, gradients: list[Tensor], lr_factor: Tensor) -> Tensor:
        spec = self.spec
        step = self.update_count + 1
        _assign_local_variable(self.update_count, step)
        if spec.clip_norm:
            gradients, _ = tf.clip_by_global_norm(gradients, spec.clip_norm)
        base_lr, backbone_lr = spec.rate * lr_factor, spec.rate * spec.backbone_rate * lr_factor
        beta_powers = (spec.momentum**step, _ADAM_BETA2**step)
        muon_groups = collections.defaultdict(list)
        for weight, gradient in zip(self.optimized_weights, gradients, strict=True):
            is_pretrained = id(weight) in self._pretrained_ids
            learning_rate = backbone_lr if is_pretrained else base_lr
            if weight.name == "beta" and spec.offset_rate != 1:
                learning_rate *= spec.offset_rate
            if spec.kind == "muon" and len(weight.shape) == 4:
                muon_groups[tuple(weight.shape), is_pretrained].append((weight, gradient))
            elif spec.kind == "adamw":
                self._apply_adamw(weight, gradient, learning_rate, beta_powers)
            else:
                self._apply_sgd(weight, gradient, learning_rate)
        for (_, is_pretrained), group in muon_groups.items():
            self._apply_muon(group, spec.muon_rate * (spec.backbone_rate if is_pretrained else 1) * lr_factor)
        for weight in self.optimized_weights:
            if weight.constraint:
                _assign_local_variable(weight, weight.constraint(weight.value))
        # The EMA decay ramps up from 0, so that the random initial weights do not linger in the average.
        decay = tf.minimum(spec.ema, (step - 1) / (step + 9))
        for weight in self.ema_tracked_weights:
            average = self.get_slot("average", weight)
            _subtract_scaled(average, 1 - decay, average - weight.value)
        return tf.constant(True)

    def _apply_sgd(self, weight: Any, gradient: Tensor, learning_rate: Tensor) -> None:
        spec, velocity = self.spec, self.get_slot("momentum", weight)
        if spec.weight_decay and len(weight.shape) > 1:
            if spec.momentum and not spec.nesterov:
                # Equivalent to adding the weight decay to the gradient, but in place and in one pass.
                _subtract_scaled(velocity, learning_rate * (spec.weight_decay / spec.momentum), weight.value)
            else:
                gradient += spec.weight_decay * weight.value
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=weight.handle,
            accum=velocity.handle,
            lr=learning_rate,
            grad=gradient,
            momentum=spec.momentum,
            use_nesterov=spec.nesterov,
        )

    def _apply_adamw(self, weight: Any, gradient: Tensor, learning_rate: Tensor, beta_powers: Any) -> None:
        if self.spec.weight_decay and len(weight.shape) > 1:
            with tf.control_dependencies([gradient]):
                _assign_local_variable(weight, weight.value * (1 - learning_rate * self.spec.weight_decay))
        tf.raw_ops.ResourceApplyAdam(
            var=weight.handle,
            m=self.get_slot("momentum", weight).handle,
            v=self.get_slot("variance", weight).handle,
            beta1_power=beta_powers[0],
            beta2_power=beta_powers[1],
            lr=learning_rate,
            beta1=self.spec.momentum,
            beta2=_ADAM_BETA2,
            epsilon=1e-8,
            grad=gradient,
        )

    def _apply_muon(self, group: list[tuple[Any, Tensor]], learning_rate: Tensor) -> None:
        """Updates a `group` of (kernel, gradient) pairs of one shape, and rescales each to unit RMS filter norm."""
        shape, directions = tuple(group[0][0].shape), []
        for weight, gradient in group:
            slot = self.get_slot("momentum", weight)
            velocity = self.spec.momentum * slot + gradient
            _assign_local_variable(slot, velocity)
            directions.append(gradient + self.spec.momentum * velocity)
        matrices = tf.reshape(tf.stack(directions), [len(group), -1, shape[-1]])
        dtype = "bfloat16" if self.precision == "bfloat16" else "float32"
        updates = tf.reshape(learning_rate * apply_newton_schulz(matrices, dtype), [-1, *shape])
        for (weight, _), update in zip(group, tf.unstack(updates), strict=True):
            scale = math.sqrt(shape[-1] / 2) * tf.math.rsqrt(tf.nn.l2_loss(weight.value) + 1e-12)
            _assign_local_variable(weight, weight.value * scale - update)
