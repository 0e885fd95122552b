from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser
from django.db import transaction

from ...models import Product


class Command(BaseCommand):
    help = "Add to a product's stock, and create the product if it is new."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("name")
        parser.add_argument("quantity", type=int)

    def handle(self, *args: Any, **options: Any) -> None:
        if options["quantity"] < 1:
            raise CommandError("the quantity must be at least 1")
        with transaction.atomic():
            product, _ = Product.objects.select_for_update().get_or_create(name=options["name"])
            product.stock += options["quantity"]
            product.save()
        self.stdout.write(f"{product.name}: {product.stock}")
