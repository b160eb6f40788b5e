import time
from functools import partial

from django.core.cache import cache
from django.core.cache.utils import make_template_fragment_key
from django.db.models import Sum
from django.http import HttpResponseBadRequest, JsonResponse
from django.shortcuts import get_object_or_404, render
from django.views.decorators.cache import cache_page
from django.views.decorators.http import require_POST

from shop.models import Product

SEARCHES_PER_MINUTE = 10


@cache_page(60)
def products(request):
    """A cached page."""
    return JsonResponse(dict(Product.objects.values_list("name", "price")))


def product(request, name):
    """A cached fragment, which a change of price deletes."""
    if request.method == "POST":
        if not (price := request.POST.get("price", "")).isdecimal():
            return HttpResponseBadRequest("price is a whole number\n")
        Product(name, int(price)).save()
        cache.delete(make_template_fragment_key("product", [name]))
    find = partial(get_object_or_404, Product, name=name)
    return render(request, "product.html", {"name": name, "product": find})


def report(request):
    """A slow value, through `get_or_set`."""

    def add_up():
        time.sleep(0.5)
        return {"at": time.time(), **Product.objects.aggregate(total=Sum("price"))}

    return JsonResponse(cache.get_or_set("report", add_up, 60))


def basket(request):
    """A cached session."""
    items = request.session.get("items", [])
    if "item" in request.POST:
        request.session["items"] = items = [*items, request.POST["item"]]
    return JsonResponse({"user": request.session.get("user"), "items": items})


@require_POST
def login(request):
    """It asks for no password, but treats the session as `django.contrib.auth` does."""
    request.session.cycle_key()
    request.session["user"] = request.POST.get("user")
    return basket(request)


@require_POST
def logout(request):
    request.session.flush()
    return basket(request)


def search(request):
    """A rate limit, counted as django-ratelimit counts."""
    key = f"searches:{request.META['REMOTE_ADDR']}"
    try:
        count = 1 if cache.add(key, 1, 60) else cache.incr(key)
    except ValueError:  # The count has just expired.
        count = 1
    if count > SEARCHES_PER_MINUTE:
        return JsonResponse({"error": "too many searches"}, status=429)
    found = Product.objects.filter(name__contains=request.GET.get("q", ""))
    return JsonResponse({"found": [each.name for each in found]})
