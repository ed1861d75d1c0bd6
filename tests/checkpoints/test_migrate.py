"""What releases 1 and 2 stored."""

import json

import imr_fast
from imr_fast import migrate
from tests.helpers import DT32, FIXTURES

RELEASE_1 = FIXTURES / "format-1"


def test_a_model_is_recognised_by_the_hash_that_release_1_gave_it():
    for source, stored in (
        (RELEASE_1, RELEASE_1 / "eval" / "report.json"),
        (DT32, FIXTURES / "progress-format-1.json"),
    ):
        model = imr_fast.load(source, config={"group_norm": False} if source == DT32 else None)
        assert migrate.earlier_model_hash(model) == json.loads(stored.read_text())["model_sha256"]
