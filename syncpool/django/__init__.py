"""A Django database backend: ``ENGINE = "syncpool.django"``. See docs/django.rst."""
