"""Checkpoints of HRM: from its own code, and from TRM's and EqR's."""

from imr_fast.models.eqr import importer
from imr_fast.models.eqr.model import EqR
from imr_fast.models.family import Upstream
from imr_fast.models.hrm.model import HRM


def read(file: Upstream) -> EqR | None:
    tensors = importer.tensors_of(file)
    if tensors is None or not (layers := importer.layers_in(tensors, "H")):
        return None
    arch = importer.arch_of(file, tensors)
    # HRM's own class has no such settings. The one in EqR's code derives from its TRM.
    if not str(arch.get("name")).endswith("@HRMModel"):
        arch = {"no_ACT_continue": False, "puzzle_emb_len": 0} | arch
    return importer.build(HRM, file, tensors, arch, high_layers=arch.get("H_layers", layers))
