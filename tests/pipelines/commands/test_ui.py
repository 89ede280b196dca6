"""The page, in a real browser."""

import re
import socket

import numpy as np
import psutil
import pytest
import requests
from PIL import ExifTags, Image
from playwright.sync_api import expect

from scadapter.models.inference.input_images import InputImage
from scadapter.models.inference.masks import read_mask
from tests.support import browser
from tests.support.pictures import picture
from tests.support.runs import cli, error_of


@pytest.fixture(scope="module")
def server(smoke):
    with browser.served(smoke / "export") as running:
        yield running


@pytest.fixture
def page(server):
    with browser.opened(server.address) as (page, elsewhere):
        yield page
    assert elsewhere == []


def upload(page, field, file):
    page.locator(f"#{field} input[type=file]").set_input_files(file)
    page.locator(f"#{field} img, #message-{field}:not(:empty)").wait_for()


def stylize(page):
    page.get_by_role("button", name="Stylize").click()
    expect(page.get_by_role("button", name="Stylize")).to_be_enabled(timeout=120_000)


def test_the_download_is_the_commands_own_file(page, smoke, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    names = ("turned.jpg", "IMG_0001.HEIC", "cmyk.tiff", "deep.png", "mask.png")
    content, *styles, mask = files = [tmp_path / name for name in names]
    picture(1).save(content, exif=exif)
    picture(2).save(styles[0])
    picture(3).convert("CMYK").save(styles[1])
    picture(4).convert("I").point(lambda value: value * 257).convert("I;16").save(styles[2])
    Image.linear_gradient("L").resize((48, 64)).save(mask)
    for field, file in zip(
        ("content", "style-1", "style-2", "style-3", "mask"), files, strict=True
    ):
        upload(page, field, file)
        expect(page.locator(f"#{field} img")).not_to_have_js_property("naturalWidth", 0)
    page.get_by_text("Sampling").click()
    for label, text in {
        "Weight 1": "3",
        "Omega": "0.6",
        "Steps": "3",
        "Negative prompt": "fog",
    }.items():
        page.get_by_label(label, exact=True).fill(text)
    stylize(page)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    options = [
        "--omega=0.6",
        "--steps=3",
        "--negative-prompt=fog",
        "--mask",
        mask,
        "--content",
        content,
    ]
    options += [f"--style={styles[0]}:3", *(f"--style={one}" for one in styles[1:])]
    assert (
        cli("stylize", "--adapter", smoke / "export", *options, "--out", tmp_path / "out")[0] == 0
    )
    written = tmp_path / "out" / download.value.suggested_filename
    assert download.value.path().read_bytes() == written.read_bytes()
    expect(page.get_by_role("heading", level=1)).to_have_text("Style transfer with smoke")


def test_each_message_stands_beside_its_field(page, tmp_path):
    def shows(field, words):
        stylize(page)
        expect(page.locator(f"#message-{field}")).to_contain_text(words)
        expect(page.locator(f"#message-{field}")).to_be_visible()

    (tmp_path / "<b>notes.jpg").write_text("no")
    picture().save(tmp_path / "a.png")
    picture(1, (20, 60)).save(tmp_path / "tall.png")
    shows("style-1", "Add a style image.")
    upload(page, "style-1", tmp_path / "<b>notes.jpg")
    shows("style-1", "Cannot read <b>notes.jpg: not an image.")
    upload(page, "style-1", tmp_path / "a.png")
    shows("content", "Add a content image, or a prompt.")
    upload(page, "content", tmp_path / "a.png")
    upload(page, "mask", tmp_path / "tall.png")
    shows("mask", "tall.png is 20 x 60")
    page.get_by_role("button", name="Remove Mask").click()
    page.get_by_text("Sampling").click()
    for field, text, words in [
        ("weight-1", "0,5", "not a comma"),
        ("omega", "2", "from 0 to 1"),
        ("num_inference_steps", "1001", "up to 999"),
        ("prompt", "a " * 80 + "sails", "is cut"),
    ]:
        page.locator(f"#field-{field}").fill(text)
        shows(field, words)
        page.locator(f"#field-{field}").fill("1")


def test_an_example_leaves_nothing_of_what_was_there(page, tmp_path):
    picture().save(tmp_path / "a.png")
    for field in ("content", "style-1", "style-2", "mask"):
        upload(page, field, tmp_path / "a.png")
    page.get_by_label("Weight 1").fill("0")
    stylize(page)
    expect(page.locator("#result img")).to_be_visible()
    page.get_by_role("button", name="Example 1").click()
    expect(page.locator("#inputs img, #styles img")).to_have_count(2)
    expect(page.locator("#result img, #mask img, #style-2 img")).to_have_count(0)
    stylize(page)
    expect(page.locator("#result img")).to_be_visible()


def test_only_the_key_gets_in_and_only_on_loopback(server):
    home, _, key = server.address.partition("#")
    assert key not in requests.get(home, timeout=60).text
    for method, path in (
        ("GET", "adapter"),
        ("GET", "example/0"),
        ("POST", "preview"),
        ("POST", "stylize"),
    ):
        for headers in ({}, {"Authorization": key[:-1]}):
            assert (
                requests.request(method, home + path, headers=headers, timeout=60).status_code
                == 403
            )
    assert {one.laddr.ip for one in psutil.Process(server.process.pid).net_connections()} == {
        "127.0.0.1"
    }


def test_a_lost_connection_and_a_restart_lose_no_upload_and_leave_no_file(smoke, tmp_path):
    picture().save(tmp_path / "a.png")
    (scratch := tmp_path / "scratch").mkdir()
    with browser.blank_page() as page:
        with browser.served(smoke / "export", TMPDIR=str(scratch)) as first:
            page.goto(first.address)
            for field in ("content", "style-1"):
                upload(page, field, tmp_path / "a.png")
            page.get_by_label("Seed").fill("7")
        stylize(page)
        expect(page.locator("#message-")).to_contain_text("cannot be reached")
        port = int(re.search(r":(\d+)/", first.address)[1])
        with browser.served(smoke / "export", port, TMPDIR=str(scratch)) as second:
            stylize(page)
            expect(page.locator("#message-")).to_contain_text("from before a restart")
            page.goto(second.address)
            stylize(page)
            expect(page.locator("#result img")).to_be_visible()
            expect(page.get_by_label("Seed")).to_have_value("7")
    assert not list(scratch.glob("scadapter-ui-*"))


@pytest.mark.parametrize(
    ("left", "middle", "expected"),
    [
        ((255, 0, 0, 255), (0, 0, 90, 255), [255, 255, 0]),
        ((255, 255, 255, 255), (0, 0, 0, 255), [255, 0, 0]),
        ((0, 0, 0, 255), (0, 0, 0, 0), [0, 255, 255]),
    ],
)
def test_what_is_painted_on_a_transparent_layer_is_restyled_unless_it_is_black(
    left, middle, expected
):
    layer = Image.fromarray(np.array([[left, middle, (0, 0, 0, 0)]], np.uint8))
    assert np.asarray(read_mask(InputImage(layer, 32), (3, 1)))[0].tolist() == expected


def test_a_port_that_is_taken_is_named(smoke):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in error_of("ui", "--adapter", smoke / "export", "--port", port)
