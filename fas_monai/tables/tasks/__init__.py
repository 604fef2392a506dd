"""What a model predicts. The audit stays binary, and runs on each of a task's views."""

from fas_monai.tables.tasks.base import BinaryTarget, Task, decision_column, threshold_column
from fas_monai.tables.tasks.binary import Binary
from fas_monai.tables.tasks.classes import Categories
from fas_monai.tables.tasks.findings import Findings
from fas_monai.tables.tasks.grades import Grades
from fas_monai.tables.tasks.referral import BinaryWithFindings, GradesWithFindings, ReferringFindings

TASKS: dict[str, type[Task]] = {task.name: task for task in (Binary, Grades, Categories, Findings)}
REFERRING_TASKS: dict[str, type[Task]] = {
    task.name: task for task in (BinaryWithFindings, GradesWithFindings, ReferringFindings)
}

__all__ = [
    "REFERRING_TASKS",
    "TASKS",
    "Binary",
    "BinaryTarget",
    "Findings",
    "Task",
    "decision_column",
    "threshold_column",
]
