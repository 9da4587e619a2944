"""Scores that are pooled over all sites' rows, where a weighted mean would be wrong.

Put one among an FLModel's `metrics`. As a float, it is the site's own value. Arithmetic on it gives a plain number.
"""

from __future__ import annotations

from typing import Any, Self, SupportsFloat

from fedferry import _native

__all__ = ["Auc", "Max", "Ratio", "Sum"]


class _Pooled(float):
    _sent: dict[str, Any]

    @classmethod
    def _of(cls, value: float, sent: dict[str, Any]) -> Self:
        score = float.__new__(cls, value)
        score._sent = sent
        return score

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of, (float(self), self._sent)


class Sum(_Pooled):
    """The sum over the sites, such as a count of errors."""

    def __new__(cls, x: SupportsFloat) -> Self:
        return cls._of(*_native.pooled("sum", [float(x)]))


class Max(_Pooled):
    """The greatest of the sites' values."""

    def __new__(cls, x: SupportsFloat) -> Self:
        return cls._of(*_native.pooled("max", [float(x)]))


class Ratio(_Pooled):
    """The sum of the numerators over the sum of the denominators, such as a sensitivity."""

    def __new__(cls, numerator: SupportsFloat, denominator: SupportsFloat) -> Self:
        return cls._of(*_native.pooled("ratio", [float(numerator), float(denominator)]))


class Auc(_Pooled):
    """The area under the ROC curve of all rows. Labels are 0 or 1, and every site's scores must be on one scale."""

    def __new__(cls, labels: Any, scores: Any) -> Self:
        classes, numbers = _column(labels, "labels"), _column(scores, "scores")
        if len(classes) != len(numbers):
            raise ValueError(f"Auc has {len(classes)} labels and {len(numbers)} scores; give one of each for a row")
        if not set(classes) <= {0, 1}:
            raise ValueError("Auc's labels must be 0 or 1, and come before the scores; pass such as labels == 2")
        return cls._of(*_native.auc([label == 1 for label in classes], numbers))


def _column(values: Any, name: str) -> list[float]:
    """An array of the shape (n, 1) counts as one of n."""
    values = getattr(values, "to_numpy", lambda: values)()
    rows = values.tolist() if hasattr(values, "tolist") else list(values)
    rows = [row[0] if isinstance(row, list | tuple) and len(row) == 1 else row for row in rows]
    try:
        return [float(row) for row in rows]
    except (TypeError, ValueError):
        raise ValueError(
            f"Auc's {name} must be one number for each row; of two classes, pass such as p[:, 1]"
        ) from None


def _to_send(scores: Any) -> Any:
    if isinstance(scores, dict):
        return {name: _to_send(score) for name, score in scores.items()}
    return scores._sent if isinstance(scores, _Pooled) else scores
