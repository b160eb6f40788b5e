"""The example's URLs, and a few more."""

from django.core.cache import cache
from django.http import HttpResponse
from django.urls import include, path
from django.views.decorators.cache import cache_page
from shop import views
from shop.models import Product


def write_and_login(request):
    Product("gift", 0).save()
    response = views.login(request)
    request.session.save()
    return response


urlpatterns = [
    path("", include("shop.urls")),
    path("clear", lambda request: HttpResponse(cache.clear())),
    path("write-and-login", write_and_login),
    path("large/<int:size>", cache_page(60)(lambda request, size: HttpResponse(b"x" * size))),
]
