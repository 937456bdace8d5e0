"""A task for inspect-ai."""

from inspect_ai import Task, task
from inspect_ai.dataset import json_dataset
from inspect_ai.scorer import includes


@task
def capitals() -> Task:
    return Task(dataset=json_dataset("capitals.jsonl"), scorer=includes())
