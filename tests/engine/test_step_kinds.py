import subprocess
import sys

from cortex_worker.models.states import StepKind
from cortex_worker.worker.step_kinds import STEP_KINDS


def test_every_step_kind_keeps_the_celery_task_name_that_older_workers_register():
    assert {step_kind.value: STEP_KINDS[step_kind].celery_task_name for step_kind in StepKind} == {
        "recall": "cortex.recall",
        "plan": "cortex.plan",
        "task": "cortex.execute",
        "synthesis": "cortex.synthesise",
        "validation": "cortex.validate",
        "capture": "cortex.capture",
    }


def test_importing_the_runtime_loads_no_worker_module_except_the_step_kinds():
    script = "import sys, cortex_worker.runtime; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    worker_modules = [name for name in loaded_modules if name.startswith("cortex_worker.worker.")]
    assert worker_modules == ["cortex_worker.worker.step_kinds"]
