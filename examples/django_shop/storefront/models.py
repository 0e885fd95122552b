from __future__ import annotations

from datetime import datetime

from django.db import models


class Product(models.Model):
    name: models.SlugField[str, str] = models.SlugField(primary_key=True)
    stock: models.PositiveIntegerField[int, int] = models.PositiveIntegerField(default=0)


class Order(models.Model):
    product: models.ForeignKey[Product, Product] = models.ForeignKey(Product, models.PROTECT)
    quantity: models.PositiveIntegerField[int, int] = models.PositiveIntegerField()
    placed: models.DateTimeField[datetime, datetime] = models.DateTimeField(auto_now_add=True)
