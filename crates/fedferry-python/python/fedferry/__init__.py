"""Federated learning for PyTorch and NumPy. A trainer imports `fedferry.client`."""

from fedferry._native import Error, __version__

__all__ = ["Error", "__version__"]
