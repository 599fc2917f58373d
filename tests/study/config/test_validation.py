"""Invalid configs are rejected before any job starts, with the key and the cause."""

import pytest
from support.workflow import load_study_config

from saco import SacoError
from saco.study.planning.plan import Plan


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"shard_sise": 3}, "Did you mean 'shard_size'"),
        ({"tasks": {"rust": {"editing": {"raduis": 2}}}}, "Did you mean 'radius'"),
        ({"task_defaults": {"object": {"book_image": 2}}}, "Did you mean 'book_images'"),
        ({"vlm": {"model": "m", "key_var": "K"}}, "Did you mean 'key_variable'"),
        ({"thresholds": {"detection": 0.1}}, "thresholds.detection"),
        ({"tasks": {"a/b": {"concept": "tree"}}}, "a/b"),
        ({"tasks": {"coat": {"concept": "a coat"}}}, "tasks.coat: Refused: clothing"),
        ({"tasks": {"rust": {"evar": {"strength": -1}}}}, "negative"),
        ({"tasks": {"rust": {"datasets": ["nope"]}}}, "'nope'"),
        ({"tasks": {"rust": {"sensitive": True, "subject": "child"}}}, "minor"),
        ({"tasks": {"rust": {"pairs": {"source": "llm"}}}}, "'llm' must be set"),
        ({"methods": {"saco": {"guidance": "weak"}}}, "no setting 'guidance'"),
        ({"methods": {"saco": {"scales": [1, 9]}}}, "outside the book"),
        ({"methods": {"vanilla": None}}, "vanilla"),
        ({"backbone": {"source": "nowhere"}}, "neither a directory"),
        ({"datasets": {"explicit": {"source": "ring-a-bell"}}}, "gated.*remove 'explicit' from"),
        ({"datasets": {"scenes": {"role": "benign"}}}, "datasets.scenes: .*cannot be benign"),
        ({"datasets": {"all_benign": {"source": "mini-benign", "prompts": 2}}}, "datasets.all_benign"),
        ({"vlm_methods": ["sako"]}, "vlm_methods: 'sako'"),
        ({"ablations": {"tasks": ["chruch"]}}, "ablations.tasks: 'chruch'"),
        ({"ablations": {"radius": [-1]}}, "ablations.radius: "),
        ({"sweep": {"saco": {"tasks": [["church"]]}}}, "sweep.saco.tasks: .*cannot be varied"),
        ({"tasks": {"church": {"editing": {"scales": [1, 9]}}}}, r"within collection.scales .*, got \[1, 9\]"),
        ({"tasks": {"church": {"evar": {"layers": "u"}}}}, "tasks.church.evar.layers"),
        ({"tasks": {"church": {"datasets": ["objects", "objects"]}}}, "'objects' twice"),
        ({"tasks": {"my café.": {"concept": "tree"}}}, "is used in file names"),
        ({"sweep": {"sako": {"radius": [1]}}}, "sweep: 'sako'"),
        ({"sweep": {"saco": {"raduis": [1]}}}, "sweep.saco.raduis: .*Did you mean 'radius'"),
        ({"sweep": {"scale-erasure": {"penalty": [1, -1]}}}, "cannot be negative"),
        ({"methods": {"saco": {"tasks": ["chruch"]}}}, "methods.saco.tasks: 'chruch'"),
        ({"methods": {"theirs": {"type": "checkpoint", "file": "gone.pth"}}}, "gone.pth is missing"),
        ({"tasks": {"two": {"together": ["church", "rust"]}}}, "'rust' is not a task of one object"),
        ({"scorers": {"clean": {"file": "mine.py"}}}, "'clean' is reserved"),
        ({"scorers": {"mine": {"file": "gone.py"}}}, "gone.py is missing"),
        ({"datasets": {"scenes": {"source": "translated", "language": "es"}}}, "needs translations.es"),
        ({"model_job": {"gpu_model": "h100"}}, "needs 'gpu: true'"),
    ],
)
def test_an_invalid_config_is_rejected_with_the_cause(overrides, message):
    with pytest.raises(SacoError, match=message):
        Plan(load_study_config(**overrides))
