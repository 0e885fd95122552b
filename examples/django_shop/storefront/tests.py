from django.test import TestCase

from .models import Product


class CatalogueTests(TestCase):
    def test_products_are_listed_with_their_stock(self) -> None:
        Product.objects.create(name="coffee", stock=3)
        self.assertEqual(self.client.get("/products/").json(), {"coffee": 3})


class OrderTests(TestCase):
    def test_no_more_is_sold_than_is_in_stock(self) -> None:
        Product.objects.create(name="coffee", stock=3)
        answers = [self.client.post("/products/coffee/orders/", {"quantity": 2}) for _ in range(2)]
        self.assertEqual([answer.status_code for answer in answers], [201, 409])
        self.assertEqual(Product.objects.get().stock, 1)
