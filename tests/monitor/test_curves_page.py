import base64
import io
import json
import re
import struct

import pytest
import requests
from click.testing import CliRunner
from PIL import Image
from playwright.sync_api import expect

from duelcap.commands import cli
from duelcap.monitor.server import CurvesServer

TOKEN = "a-token-for-tests"
BEARER_HEADERS = {"Authorization": f"Bearer {TOKEN}"}
MARKUP = '<img src=x onerror="document.title=1"><a href="x">$data &amp; <!--<script>'
TRACE_LENGTHS_SCRIPT = "plot => plot.data.map(trace => [trace.name, trace.y.length])"
ORIENTATION_TAG = struct.pack("<HHII", 0x0112, 3, 1, 6)  # a rotation by 90 degrees
MISTYPED_TAG = struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")  # XResolution as ASCII instead of a rational


@pytest.fixture
def server(fake_run):
    with CurvesServer(fake_run.path, lambda: TOKEN) as server:
        yield server


def run_report_command(*arguments):
    return CliRunner().invoke(cli, ["report", *map(str, arguments)])


def locate_plot(page, chart):
    return page.locator(f"[data-chart={chart}] .js-plotly-plot").first


@pytest.mark.parametrize("path", ["/", "/data", "/plotly.js", "/d/any/", "/d-solo/any/x?panelId=41"])
def test_route_requires_valid_token(server, fake_run, path):
    fake_run.log_validation("rl", 10, 1.0, "a private caption")
    url = server.url + path
    for invalid_credentials in (
        {},
        {"headers": {"Authorization": f"Bearer {TOKEN[:-1]}"}},
        {"headers": {"Authorization": "Bearer é"}},
        {"cookies": {"ray-authentication-token": "wrong"}},
    ):
        response = requests.get(url, **invalid_credentials)
        assert response.status_code == 401 and "private" not in response.text
    assert requests.post(url, data={"token": "wrong"}).status_code in (401, 403)
    assert requests.get(url, headers=BEARER_HEADERS).status_code == 200
    assert requests.get(url, cookies={"ray-authentication-token": TOKEN}).status_code == 200


def test_server_rejects_empty_token(fake_run):
    with CurvesServer(fake_run.path, lambda: "") as server:
        assert requests.get(server.url + "/data").status_code == 401
        assert requests.post(server.url, data={"token": ""}).status_code == 403


def test_unauthenticated_health_checks_return_constant_responses(server, fake_run):
    def fetch_health_responses():
        return [requests.get(server.url + path).json() for path in ("/api/health", "/api/v1/query?query=x")]

    original = fetch_health_responses()
    fake_run.log_all_stages()
    assert fetch_health_responses() == original and original[0] == {"database": "ok"}


def test_server_exposes_only_image_thumbnails(server, fake_run):
    text_path = fake_run.path / "notes.txt"
    text_path.write_text("not an image")
    for image_path, has_thumbnail in [
        (fake_run.image_path, True),
        (text_path, False),
        (fake_run.path / "missing.jpg", False),
    ]:
        fake_run.log_validation("rl", 10, 1.0, picture=str(image_path))
        response = requests.get(server.url + "/data", headers=BEARER_HEADERS)
        assert bool(response.json()["pictures"][0]["source"]) == has_thumbnail
        assert str(fake_run.path) not in response.text
    assert requests.get(server.url + "/image.png", headers=BEARER_HEADERS).status_code == 404


@pytest.mark.parametrize(
    ("exif", "expected_size"),
    [
        (b"II*\0\x08\0\0\0\x01\0" + ORIENTATION_TAG + bytes(4), (240, 320)),
        (b"II*\0\x08\0\0\0\x02\0" + ORIENTATION_TAG + MISTYPED_TAG + bytes(4), (240, 320)),
        (b"not a TIFF header", (320, 240)),
    ],
    ids=["valid", "mistyped-tag", "invalid-header"],
)
def test_thumbnail_applies_exif_orientation_if_readable(server, fake_run, exif, expected_size):
    Image.new("RGB", (640, 480)).save(fake_run.image_path, exif=b"Exif\0\0" + exif)
    fake_run.log_validation("rl", 10, 1.0)
    source = requests.get(server.url + "/data", headers=BEARER_HEADERS).json()["pictures"][0]["source"]
    assert Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).size == expected_size


def test_ray_environment_preserves_configured_grafana(server, monkeypatch):
    monkeypatch.setenv("RAY_GRAFANA_HOST", "http://127.0.0.1:3000")
    assert server.get_ray_environment() == {}


def test_standalone_page_polls_run_after_login(server, fake_run, page):
    fake_run.log_training("rl", 10)
    page.goto(server.url + "/?theme=dark")
    for token in ("wrong", TOKEN):
        expect(page.locator(".chart")).to_have_count(0)
        page.get_by_label("token").fill(token)
        page.get_by_role("button").click()
    assert locate_plot(page, "reward").evaluate(TRACE_LENGTHS_SCRIPT) == [["sampled", 1], ["greedy", 1]]
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    for stage_step in range(20, 201, 10):
        fake_run.log_training("rl", stage_step, {"entropy": 0.0})
    expect(page.get_by_text("rl 200 / 400")).to_be_visible(timeout=20_000)
    expect(page.get_by_role("alert")).to_contain_text("Entropy has collapsed")
    assert locate_plot(page, "reward").evaluate(TRACE_LENGTHS_SCRIPT) == [["sampled", 20], ["greedy", 20]]
    assert not page.script_errors and all(url.startswith(server.url) for url in page.requested_urls)


def test_report_renders_all_sections_from_single_file(fake_run, page):
    fake_run.log_all_stages().log_training("rl", 400, {"a/new/value": 3.0})
    (fake_run.path / "results").mkdir()
    (fake_run.path / "results/val-best-beam3.scores.json").write_text('{"CIDEr": 0.7412, "Bleu_4": 0.293}')
    result = run_report_command(fake_run.path, "--json")
    assert json.loads(result.stdout) == {"report": str(fake_run.path / "report.html"), "runs": ["run"]}
    assert str(fake_run.path) not in (fake_run.path / "report.html").read_text()
    fake_run.image_path.unlink()
    page.goto((fake_run.path / "report.html").as_uri())
    assert locate_plot(page, "reward").evaluate(TRACE_LENGTHS_SCRIPT) == [["sampled", 40], ["greedy", 40]]
    assert locate_plot(page, "loss").evaluate("plot => plot.data[0].x.slice(9, 12)") == [100, None, 110]
    assert locate_plot(page, "other").evaluate(TRACE_LENGTHS_SCRIPT) == [["a/new/value", 1]]
    assert page.locator("td").all_inner_texts() == ["run", "val-best-beam3", "29.3", "74.1"]
    assert page.locator("dd").all_inner_texts() == ["caption of rl", "caption of mle", "a square, red"]
    assert page.locator("figure img").evaluate("image => image.naturalWidth") == 320
    page.get_by_label("X axis").select_option("minutes")
    assert locate_plot(page, "validation_cider").evaluate("plot => plot.data[0].x.at(-1)") == round(106 / 60, 3)
    assert not page.script_errors and len(page.requested_urls) == 1


def test_comparison_report_escapes_markup(make_fake_run, page, tmp_path):
    names = [f"a/{MARKUP}", f"b/{MARKUP}"]
    for name in names:
        fake_run = make_fake_run(name)
        fake_run.log_training("rl", 10, {f"reward/{MARKUP}": 1.0})
        fake_run.log_validation("rl", 10, 1.0, "</script>" + MARKUP, image_id=MARKUP)
    assert run_report_command(*(tmp_path / name for name in names), "--out", tmp_path / "both.html").exit_code == 0
    page.goto((tmp_path / "both.html").as_uri())
    assert locate_plot(page, "reward").locator(".legendtext").all_text_contents() == names
    assert page.locator("h1").all_inner_texts() == names
    assert page.locator("dd").all_inner_texts()[:2] == ["</script>" + MARKUP] * 2
    assert page.locator("img").count() == 1 and page.locator("a").count() == 0
    assert not page.script_errors and len(page.requested_urls) == 1


def test_report_rejects_invalid_paths_without_writing(fake_run, tmp_path):
    original = fake_run.log_all_stages().log.path.read_bytes()
    for arguments, cause in [
        ([tmp_path], "not a run directory"),
        ([fake_run.path, "--out", fake_run.log.path], ".html"),
    ]:
        result = run_report_command(*arguments)
        assert result.exit_code == 1 and re.fullmatch(f"Error: .*{cause}.*\n", result.stderr)
    assert fake_run.log.path.read_bytes() == original
