"""Celery's settings, for the worker and its callers alike."""


def settings(folder):
    paths = {"data_folder_in": "queue", "data_folder_out": "queue", "control_folder": "control"}
    options = {name: str(folder / path) for name, path in paths.items()}
    return {
        "broker_url": "filesystem://",
        "broker_transport_options": {**options, "polling_interval": 0.01},
        "worker_prefetch_multiplier": 0,
        "worker_enable_remote_control": False,
    }
