"""A closed-form linear probe, whose fit and leave-one-out cross-validation cost one matrix inverse."""

import numpy as np

from keras_resnet.utils import console

_MAX_SCORES_PER_CHUNK = 10**7


class RidgeProbe:
    """Ridge regression onto one-hot targets, in closed form.

    scikit-learn's RidgeClassifier is not used because it allocates the dense (examples, classes) targets.

    Args:
        features: (examples, dimensions) float32 features.
        labels: (examples,) class indices.
        class_count: The number of classes.
        balanced: Whether to weight the examples so that every class has the same total weight.

    Attributes:
        kernel: (dimensions, classes) fitted weights.
        bias: (classes,) fitted biases.
    """

    def __init__(
        self, features: np.ndarray, labels: np.ndarray, class_count: int, balanced: bool = False
    ) -> None:
        self.features, self.labels = features, labels
        self.class_counts = np.bincount(labels, minlength=class_count)
        weights = 1 / self.class_counts[labels] if balanced else np.ones(len(features))
        self._sample_weights = (weights / weights.mean()).astype(np.float32)
        self._feature_mean = self._sample_weights @ features / len(features)
        with console.create_progress_bar("Fitting the linear probe", 2, "step") as bar:
            weighted = features - self._feature_mean
            weighted *= np.sqrt(self._sample_weights)[:, None]
            regularizer = np.eye(features.shape[1], dtype=np.float32)
            self._inverse_gram = np.linalg.inv(weighted.T @ weighted + regularizer)
            bar.update()
            class_sums = np.zeros((class_count, features.shape[1]), np.float32)
            for row, label, weight in zip(features, labels, self._sample_weights, strict=True):
                class_sums[label] += weight * (row - self._feature_mean)
            self.kernel = self._inverse_gram @ class_sums.T
            target_means = np.bincount(labels, self._sample_weights, class_count) / len(features)
            self.bias = (target_means - self._feature_mean @ self.kernel).astype(np.float32)
            bar.update()

    def split_rows(self) -> list[np.ndarray]:
        """Returns all row indices, in chunks whose (rows, classes) scores take bounded memory."""
        chunk_count = -(-len(self.features) * len(self.class_counts) // _MAX_SCORES_PER_CHUNK)
        return np.array_split(np.arange(len(self.features)), chunk_count)

    def compute_leave_one_out_scores(self, rows: np.ndarray) -> np.ndarray:
        """Returns the (rows, classes) scores that each example would get if it were excluded from the fit.

        They follow exactly from its leverage. The only example of a class is not excluded.
        """
        features, labels = self.features[rows], self.labels[rows]
        centered = features - self._feature_mean
        squared_distances = (centered @ self._inverse_gram * centered).sum(1)
        leverage = self._sample_weights[rows] * (squared_distances + 1 / len(self.features))
        leverage[self.class_counts[labels] == 1] = 0
        scores = features @ self.kernel + self.bias
        scores[np.arange(len(rows)), labels] -= leverage
        return scores / (1 - leverage[:, None])
