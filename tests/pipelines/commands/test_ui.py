import io
import socket

import psutil
from PIL import ExifTags, Image

from scadapter import SCAdapterPipeline
from tests.support import browser
from tests.support.pictures import distance, picture
from tests.support.runs import error_of


def test_the_page_goes_from_uploads_to_the_pipelines_result_on_loopback_alone(smoke, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    files = [tmp_path / name for name in ("turned.jpg", "cmyk.jpg", "deep.png")]
    picture(1).save(files[0], exif=exif)
    picture(2).convert("CMYK").save(files[1])
    picture(3).convert("I").point(lambda value: value * 257).convert("I;16").save(files[2])
    wide = {"GRADIO_SERVER_NAME": "127.0.0.2", "GRADIO_ANALYTICS_ENABLED": "True"}
    wide["TMPDIR"] = str(tmp_path)
    with browser.served(smoke / "export", **wide) as (process, port), browser.opened(port) as seen:
        page, elsewhere = seen
        button = page.get_by_role("button", name="Stylize")
        button.click()
        page.get_by_text("Add a style image.").wait_for()
        for name, file in zip(("content", "style-1", "style-2"), files, strict=True):
            page.locator(f"#{name} input[type=file]").set_input_files(file)
            page.locator(f"#{name} img").wait_for()
        page.get_by_label("number input for Weight 2").fill("0.25")
        page.get_by_label("number input for Omega").fill("0.6")
        button.click()
        address = page.locator("#result img").get_attribute("src")
        shown = Image.open(io.BytesIO(page.request.get(address).body()))
        config = page.request.get(f"http://127.0.0.1:{port}/config").json()
        sockets = psutil.Process(process.pid).net_connections()
    pipe = SCAdapterPipeline.from_pretrained(smoke / "export")
    assert distance(shown, pipe(files[0], files[1:], weights=[1, 0.25], omega=0.6).images[0]) < 0.02
    assert shown.size == (48, 64)
    assert (elsewhere, config["analytics_enabled"]) == ([], False)
    assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
    assert not list(tmp_path.glob("scadapter-ui-*"))  # The uploads went with the server.


def test_a_port_that_is_taken_is_named(smoke):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in error_of("ui", "--adapter", smoke / "export", "--port", port)
