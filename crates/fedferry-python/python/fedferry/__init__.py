"""Federated learning for PyTorch and NumPy.

A trainer imports `fedferry.client`, and a workflow `fedferry.workflow`. What is here runs jobs from Python.
"""

from fedferry import metrics
from fedferry._control.outcome import Best, Fetched, Outcome, Round
from fedferry._control.program import run
from fedferry._control.server import JobState, ListedJob, ListedSite, Server, SiteDatasets, Submitted, connect
from fedferry._native import BudgetSpent, Error, __version__

__all__ = [
    "Best",
    "BudgetSpent",
    "Error",
    "Fetched",
    "JobState",
    "ListedJob",
    "ListedSite",
    "Outcome",
    "Round",
    "Server",
    "SiteDatasets",
    "Submitted",
    "__version__",
    "connect",
    "metrics",
    "run",
]
