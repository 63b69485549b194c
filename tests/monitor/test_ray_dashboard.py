"""End-to-end tests of the Ray dashboard: `launch` on Ray, with Chromium as the client."""

import json
import os
import re
import secrets
from urllib.parse import urlsplit

import pytest
import requests
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families
from run_process import RunProcess

REWARD_PLOT_SELECTOR = "[data-chart=reward] .js-plotly-plot"
TIMEOUT_MILLISECONDS = 120_000
TOKEN = secrets.token_hex()


@pytest.fixture(scope="module")
def live_run(scenes_corpus, quick_settings, tmp_path_factory):
    """A run in its RL stage, with too many epochs to finish during the tests."""
    settings = [*quick_settings, "rl.epochs=10000", "rl.validate_every=4", "log_every=12", "actors=1"]
    path, environment = tmp_path_factory.mktemp("live") / "run", os.environ | {"RAY_AUTH_TOKEN": TOKEN}
    with RunProcess(path, settings, f"--corpus={scenes_corpus.path}", env=environment) as run:
        run.wait_until(lambda: run.get_status().get("stage") == "rl")
        yield run


def submit_token(page, url):
    page.set_default_timeout(TIMEOUT_MILLISECONDS)
    page.goto(url)
    page.get_by_label("Authentication Token", exact=True).fill(TOKEN)
    page.get_by_role("button", name="Submit").click()


def test_metrics_tab_updates_reward_curve(live_run, page):
    assert requests.get(live_run.get_status()["curves_url"] + "/data").status_code == 401
    submit_token(page, live_run.get_status()["dashboard_url"])
    page.get_by_role("link", name="Metrics", exact=True).click()
    tab = page.frame_locator("iframe[title='Core Dashboard']")

    def read_reward_trace():
        return tab.locator(REWARD_PLOT_SELECTOR).evaluate("plot => plot.data.find(trace => trace.name === 'sampled')")

    first_trace = read_reward_trace()
    live_run.wait_until(lambda: read_reward_trace()["x"][-1] > first_trace["x"][-1])
    logged_rewards = [row["reward/sampled"] for row in live_run.read_metrics() if "reward/sampled" in row]
    assert first_trace["y"] == pytest.approx(logged_rewards[: len(first_trace["y"])], rel=1e-4)
    expect(tab.locator("figure img").first).to_be_attached(timeout=TIMEOUT_MILLISECONDS)
    assert {urlsplit(url).hostname for url in page.requested_urls} == {"127.0.0.1"}


def test_dashboard_login_authenticates_overview_on_localhost(live_run, page):
    submit_token(page, live_run.get_status()["dashboard_url"].replace("127.0.0.1", "localhost"))
    overview_frame = page.frame_locator("iframe[src*='panelId=41']")
    expect(overview_frame.locator(REWARD_PLOT_SELECTOR)).to_be_visible(timeout=TIMEOUT_MILLISECONDS)


def test_ray_exports_gauges_queried_by_grafana_dashboard(live_run):
    session = requests.Session()
    session.headers["Authorization"] = f"Bearer {TOKEN}"
    panels = json.loads((live_run.path / "grafana-dashboard.json").read_text())["panels"]
    # The last panel is for keys that match no other chart.
    queried_names = {re.search(r"ray_\w+", panel["targets"][0]["expr"])[0] for panel in panels[:-1]}
    discovery_url = live_run.get_status()["dashboard_url"] + "/api/prometheus/sd"
    exporter_address = session.get(discovery_url).json()[0]["targets"][0]

    def fetch_exported_samples():
        families = text_string_to_metric_families(session.get(f"http://{exporter_address}/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name in queried_names]
        return {sample.name for sample in samples} == queried_names and samples

    values = {
        (sample.name, sample.labels["run"], sample.labels["series"]): sample.value
        for sample in live_run.wait_until(fetch_exported_samples)
    }
    rewards = [row.get("reward/sampled") for row in live_run.read_metrics()]
    assert values["ray_duelcap_reward", "run", "sampled"] in [reward for reward in rewards if reward]
