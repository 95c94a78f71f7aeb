"""Orders tests so that the model is loaded as seldom as possible."""

import pytest

_ENGINES = {"warm_engine", "fresh_engine", "engine_factory"}


def group_by_engine(items: list[pytest.Item]) -> None:
    """Warm tests first, grouped by their marker, then fresh ones. Other tests keep their places."""
    markers: dict[str, int] = {}

    def cost(item: pytest.Item) -> tuple[bool, int]:
        marker = repr([mark.kwargs for mark in item.iter_markers("gpu_engine")])
        return "warm_engine" not in _fixtures(item), markers.setdefault(marker, len(markers))

    places = [place for place, item in enumerate(items) if _ENGINES & _fixtures(item)]
    grouped = sorted((items[place] for place in places), key=cost)
    for place, item in zip(places, grouped, strict=True):
        items[place] = item


def _fixtures(item: pytest.Item) -> set[str]:
    return set(getattr(item, "fixturenames", ()))
