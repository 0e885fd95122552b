from django import forms
from django.db.models import Sum
from django.http import HttpRequest, JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_GET, require_POST

import syncpool

from .models import Order, Product


class OrderForm(forms.Form):
    quantity = forms.IntegerField(min_value=1)


@require_GET
def products(request: HttpRequest) -> JsonResponse:
    return JsonResponse(dict(Product.objects.order_by("name").values_list("name", "stock")))


@require_GET
@syncpool.deadline(28)  # in place of the 25 s that other requests have
def sales(request: HttpRequest) -> JsonResponse:
    return JsonResponse(dict(Order.objects.values_list("product__name").annotate(Sum("quantity"))))


@require_POST
def order(request: HttpRequest, name: str) -> JsonResponse:
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    quantity = form.cleaned_data["quantity"]
    # The row stays locked until the request's transaction ends, so nothing is sold twice.
    product = get_object_or_404(Product.objects.select_for_update(), name=name)
    if product.stock < quantity:
        return JsonResponse({"stock": product.stock}, status=409)
    product.stock -= quantity
    product.save()
    placed = Order.objects.create(product=product, quantity=quantity)
    return JsonResponse({"order": placed.pk, "stock": product.stock}, status=201)
