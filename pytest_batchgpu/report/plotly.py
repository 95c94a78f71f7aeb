"""The few kinds of Plotly figure that the charts are made of."""

from collections.abc import Sequence
from typing import Any

Figure = dict[str, Any]


def line_trace(
    name: str, x: Sequence[object], y: Sequence[object], digits: str, unit: str = ""
) -> Figure:
    return {
        "name": name,
        "x": x,
        "y": y,
        "mode": "lines+markers",
        "hovertemplate": f"%{{y:{digits}}}{unit}",
    }


def bar_trace(name: str, rows: Sequence[str], values: Sequence[float]) -> Figure:
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "y": rows,
        "x": values,
        "hovertemplate": "%{x:.4g}",
    }


def bar_figure(title: str, traces: list[Figure], unit: str, rows: int = 2) -> Figure:
    figure = plain_figure(title, traces, unit, "")
    figure["wide"] = rows > 2
    figure["layout"] |= {
        "barmode": "stack",
        "hovermode": "closest",
        "height": max(280, 150 + 24 * rows),
    }
    figure["layout"]["yaxis"] |= {"autorange": "reversed", "type": "category"}
    return figure


def plain_figure(title: str, traces: list[Figure], x: str, y: str) -> Figure:
    layout = {
        "xaxis": {
            "title": {"text": x},
            "type": "linear" if x in ("seconds", "minutes", "hours") else "category",
        },
        "yaxis": {"title": {"text": y}, "rangemode": "tozero"},
        "hovermode": "x unified",
        "height": 280,
    }
    return {"title": title, "data": traces, "layout": layout}
