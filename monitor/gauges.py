"""The charts as Ray gauges, and a Grafana dashboard that plots them."""

from collections.abc import Mapping
from typing import Any

from ..errors import sanitize_line
from .charts import CHARTS, Chart, find_chart

GAUGE_PREFIX = "duelcap_"
DATA_SOURCE = {"type": "prometheus", "uid": "${datasource}"}


class Gauges:
    def __init__(self, run_name: str) -> None:
        from ray.util.metrics import Gauge  # `train` uses the watcher without importing Ray

        self.run_name = sanitize_line(run_name)
        self._gauges = {chart: Gauge(GAUGE_PREFIX + chart.name, chart.title, ("run", "series")) for chart in CHARTS}

    def set_values(self, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            chart = find_chart(key)
            self._gauges[chart].set(value, {"run": self.run_name, "series": chart.get_label(key)})


def build_grafana_dashboard() -> dict[str, Any]:
    run_variable = {
        "name": "run",
        "type": "query",
        "datasource": DATA_SOURCE,
        "query": f"label_values(ray_{GAUGE_PREFIX}throughput, run)",
        "refresh": 2,  # on each change of the time range
        "multi": True,
        "includeAll": True,
    }
    return {
        "uid": "duelcap",
        "title": "duelcap",
        "schemaVersion": 39,
        "refresh": "10s",
        "time": {"from": "now-6h", "to": "now"},
        "templating": {"list": [{"name": "datasource", "type": "datasource", "query": "prometheus"}, run_variable]},
        "panels": [_build_panel(index, chart) for index, chart in enumerate(CHARTS)],
    }


def _build_panel(index: int, chart: Chart) -> dict[str, Any]:
    # Ray adds labels of its own, which change when a run is resumed.
    query = f'{chart.scale} * max by (run, series) (ray_{GAUGE_PREFIX}{chart.name}{{run=~"$run"}})'
    return {
        "id": index + 1,
        "type": "timeseries",
        "title": chart.title,
        "description": chart.note,
        "datasource": DATA_SOURCE,
        "gridPos": {"x": 8 * (index % 3), "y": 8 * (index // 3), "w": 8, "h": 8},
        "targets": [{"refId": "A", "expr": query, "legendFormat": "{{run}} {{series}}"}],
    }
