"""A finished run as scikit-learn's tools expect it: a fitted encoder and a fitted estimator.

Like scikit-learn's own `FrozenEstimator`, they stay as they are when they are fitted or cloned.
"""

import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin
from torch import nn

from veilfed.data.features import feature_names
from veilfed.data.loading import load_inputs
from veilfed.data.metrics import concordance
from veilfed.data.records import Inputs
from veilfed.data.tasks import Classification, Multilabel, as_labels, task_for
from veilfed.errors import VeilfedError, one_kind_of_error
from veilfed.models.prediction import Predictor, trained_plan, with_threshold
from veilfed.plan.loading import PlanSource
from veilfed.plan.task import TaskPlan


def load_encoder(run: Path | str) -> "Encoder":
    """What turns a table into the numbers that the run's model takes."""
    # No model is built, so none has to be named.
    return Encoder(trained_plan(Path(run), None, has_module=True)[0].task)


def load_estimator(
    run: Path | str,
    plan: PlanSource | None = None,
    *,
    model: nn.Module | None = None,
    threshold: float | None = None,
    encoded: bool = False,
) -> "Classifier | Regressor | RiskScorer":
    """The trained model, built once. `plan` and `model` are as in `load_model`.

    It takes what `predict` takes or, with `encoded`, the output of the run's encoder.
    """
    predictor = Predictor(*trained_plan(Path(run), plan, model is not None), model)
    task = with_threshold(predictor.plan.task, threshold)
    if task.is_dense:
        raise VeilfedError(f"scikit-learn has no estimator for {task.kind}. Use veilfed.predict.")
    if task.classes:
        return Classifier(predictor, encoded, threshold)
    return (RiskScorer if task.kind == "survival" else Regressor)(predictor, encoded)


class _Fitted(BaseEstimator):
    # A tool may ask hundreds of times, and one warning about missing values is enough.
    _has_read = False

    def fit(self, X: Any = None, y: Any = None, **_: Any) -> Self:
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_clone__(self) -> Self:
        return copy.copy(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _read(self, X: Any, task: TaskPlan, folder: Path = Path()) -> Inputs:
        if isinstance(X, pd.Series):  # one record
            X = X.to_frame().T
        if task.columns and isinstance(X, np.ndarray | list):
            rows = _matrix(X, len(task.columns), "the plan's columns, in its order", object)
            X = pd.DataFrame(rows, columns=list(task.columns))
        with one_kind_of_error():
            inputs = load_inputs(X, task, folder, warn=not self._has_read)
        self._has_read = True
        return inputs


def _matrix(X: Any, width: int, what: str, dtype: type) -> np.ndarray:
    try:
        rows: np.ndarray = np.asarray(X, dtype)
    except (TypeError, ValueError):
        raise VeilfedError(f"X is no array of {what}.") from None
    if rows.shape[1:] != (width,):
        raise VeilfedError(f"X has shape {rows.shape}, and needs {width} values a row: {what}.")
    return rows


class Encoder(TransformerMixin, _Fitted):
    """It follows from the plan's public ranges and categories, so it holds nothing private."""

    def __init__(self, task: TaskPlan) -> None:
        if not task.columns or task.text_column:
            raise VeilfedError(
                "An encoder is for a table of numbers and categories. For text and arrays, give "
                "the records to the estimator as they are."
            )
        self.task = task
        self.feature_names_in_ = np.array(list(task.columns), dtype=object)
        self.n_features_in_ = len(task.columns)

    def transform(self, X: Any) -> Any:
        return self._read(X, self.task)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        return np.array(feature_names(self.task), dtype=object)

    def __repr__(self, N_CHAR_MAX: int = 0) -> str:
        return f"Encoder({len(self.task.columns)} columns)"


class _Model(_Fitted):
    def __init__(self, predictor: Predictor, encoded: bool = False) -> None:
        self.predictor, self.encoded = predictor, encoded
        task = predictor.plan.task
        if task.columns or encoded:
            names = Encoder(task).get_feature_names_out() if encoded else list(task.columns)
            self.feature_names_in_, self.n_features_in_ = np.array(names, object), len(names)

    def predict(self, X: Any) -> np.ndarray:
        task = self.predictor.plan.task
        columns = task_for(task).predictions(self._outputs(X))
        return np.column_stack(list(columns.values())) if task.ranges else columns["prediction"]

    def _outputs(self, X: Any) -> np.ndarray:
        plan = self.predictor.plan
        if not self.encoded:
            return self.predictor.outputs(self._read(X, plan.task, plan.folder))
        return self.predictor.outputs(
            _matrix(X, self.n_features_in_, "the encoder's output", np.float32)
        )


class Regressor(RegressorMixin, _Model):
    """Predictions are in the label's units, and within its range."""


class RiskScorer(_Model):
    """`predict` gives the chance of the event by the last of the task's times."""

    def predict_survival(self, X: Any) -> np.ndarray:
        """The chance of no event so far, with a column for each of the task's times."""
        _, *chances = task_for(self.predictor.plan.task).predictions(self._outputs(X)).values()
        return np.column_stack(chances)

    def score(self, X: Any, y: Any) -> float:
        """The C-index."""
        times, events = _matrix(y, 2, "the time, then 1 for an event or else 0", float).T
        if not np.isin(events, (0, 1)).all() or np.isnan(times).any():
            raise VeilfedError("Each row of y needs a time, then 1 for an event or else 0.")
        index = concordance(self.predict(X), times, events == 1)
        return np.nan if index is None else index


class Classifier(ClassifierMixin, _Model):
    """`classes_` is sorted, as scikit-learn's metrics assume, and `predict_proba` follows it.

    A multi-label model keeps the plan's order, and predicts a column of 0 and 1 for each class.
    """

    def __init__(
        self, predictor: Predictor, encoded: bool = False, threshold: float | None = None
    ) -> None:
        super().__init__(predictor, encoded)
        self.threshold, task = threshold, predictor.plan.task
        labels = as_labels(task.classes or [])
        self._order = np.argsort(labels.astype(str) if labels.dtype == object else labels)
        if task.kind == "multilabel":
            self._order = np.arange(len(labels))
        self.classes_ = labels[self._order]

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._task().chances(self._outputs(X))[:, self._order]

    def predict(self, X: Any) -> np.ndarray:
        answers = self._task().decisions(self._outputs(X))
        if answers.ndim > 1:
            return answers.astype(np.int64)
        return self.classes_[np.argsort(self._order)[answers]]

    def _task(self) -> Classification | Multilabel:
        task = with_threshold(self.predictor.plan.task, self.threshold)
        return Multilabel(task) if task.kind == "multilabel" else Classification(task)
