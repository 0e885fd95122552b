"""The application as a Celery task. Messages and answers are files in one folder, so no broker runs."""

import json
import os
from pathlib import Path

from celery import Celery

from .app import record
from .broker import settings

folder = Path(os.environ["BROKER_FOLDER"])
app = Celery(**settings(folder))


@app.task(name="record")
def record_task(number):
    draft = folder / f"{number}.draft"
    draft.write_text(json.dumps(record(number)))
    draft.rename(folder / f"{number}.answer")
