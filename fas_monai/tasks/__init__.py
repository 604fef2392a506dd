"""What a model predicts. The audit stays binary, and runs on each of a task's views."""

from fas_monai.tasks.base import Task, View
from fas_monai.tasks.binary import Binary

TASKS: dict[str, type[Task]] = {task.name: task for task in (Binary,)}

__all__ = ["TASKS", "Binary", "Task", "View"]
