"""Imported once by the fork server of `support.warm`, so that no launch pays for these imports."""

import gc
from importlib import import_module

from saco.safety.screen import validate_prompt

MODULES = (
    "torch open_clip pandas pyarrow.parquet scipy.optimize seaborn snakemake.cli openai torch_fidelity "
    "snakemake.workflow scipy.stats matplotlib.backends.backend_pdf onnxruntime cv2 torchmetrics torch._dynamo "
    "transformers.models.t5.modeling_t5 transformers.models.auto.tokenization_auto "
    "saco.study.execution.startup saco.study.execution.hardware saco.study.execution.worker "
    "saco.study.stages.check saco.study.stages.score saco.study.stages.books saco.report.tables saco.report.charts"
).split()

for module in MODULES:
    import_module(module)
validate_prompt("a church", True)  # compiles the prompt filter's regular expressions
gc.freeze()  # otherwise each fork's garbage collector traverses, and so copies, all of these objects
