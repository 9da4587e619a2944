"""Made-up points around three centres, of which each site has other shares. Put your own data here."""

import numpy as np


def load(site: str) -> np.ndarray:
    random = np.random.default_rng(list(site.encode()))
    centres = np.array([[-3.0, 0.0], [3.0, 0.0], [0.0, 4.0]])
    chosen = random.choice(3, size=300, p=random.dirichlet([2, 2, 2]))
    return np.asarray(centres[chosen] + random.normal(size=(300, 2)))
