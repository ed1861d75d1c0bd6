"""EqR's damped update."""

from imr_fast.kernels.eqr.reference import Kernels, Network


def build(backend: str, network: Network) -> Kernels:
    return Kernels(backend, network)
