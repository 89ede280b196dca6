"""`scadapter ui`: the pipeline behind a page on this machine."""

import html
import logging
import os
import signal
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from scadapter.configs.errors import UserError, explain
from scadapter.data.imaging.filters import FILTERS
from scadapter.data.imaging.images import find_images, load_image
from scadapter.data.imaging.pixels import to_image, to_tensor
from scadapter.models.inference.pipeline import SCAdapterPipeline
from scadapter.pipelines.standins import DEMO

log = logging.getLogger(__name__)
HOST = "127.0.0.1"
REFERENCES = 3
_MAX_UPLOAD = "200mb"
_EXAMPLES = 4


def import_gradio() -> Any:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    try:
        import gradio
    except ImportError:
        raise UserError('The page needs Gradio. Install it with: pip install ".[ui]"') from None
    return gradio


def check_port(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on port {port}: {error}. Give another --port.") from None


def serve(pipe: SCAdapterPipeline, port: int, examples: Sequence[Sequence[Image.Image]]) -> None:
    """Serve the page. Each argument of `launch` overrides one of Gradio's environment variables."""
    gradio = import_gradio()
    # Uploads are readable by this user alone, and go when the server does.
    with tempfile.TemporaryDirectory(prefix="scadapter-ui-") as folder:
        os.environ["GRADIO_TEMP_DIR"] = folder
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        page = build_page(pipe, _saved(examples, Path(folder)))
        page.launch(
            quiet=True,
            prevent_thread_lock=True,
            server_name=HOST,
            server_port=port,
            share=False,
            ssr_mode=False,
            mcp_server=False,
            enable_monitoring=False,
            max_file_size=_MAX_UPLOAD,
            footer_links=[],
            # The default theme would load its fonts from Google.
            theme=gradio.themes.Default(font=["system-ui"], font_mono=["monospace"]),
        )
        log.info("The page is at http://%s:%d/. Ctrl-C ends it.", HOST, port)
        page.block_thread()


def build_page(pipe: SCAdapterPipeline, examples: list[list[str]]) -> Any:
    gr = import_gradio()

    def upload(label: str, height: int) -> Any:
        # Without a mode, Gradio hands over the file as it came, for our own loader to read.
        return gr.Image(
            label=label,
            type="filepath",
            image_mode=None,
            sources=["upload"],
            height=height,
            elem_id=label.lower().replace(" ", "-"),
        )

    def stylize(values: dict[Any, Any]) -> Image.Image:
        given = [(values[one], values[weight]) for one, weight in blend if values[one]]
        if not given:
            raise gr.Error("Add a style image.", print_exception=False)
        styles, weights = zip(*given, strict=True)
        options = {name: values[control] for name, control in controls.items()}
        try:
            return pipe(style=styles, weights=weights, **options).images[0]
        except Exception as error:
            if message := explain(error):
                raise gr.Error(html.escape(message), print_exception=False) from None
            raise

    with gr.Blocks(title="scadapter", analytics_enabled=False) as page:
        with gr.Row():
            with gr.Column():
                controls = {"content": upload("Content", 280)}
                blend = []
                with gr.Row():
                    for number in range(1, REFERENCES + 1):
                        with gr.Column(min_width=150):
                            picture = upload(f"Style {number}", 160)
                            blend.append(
                                (picture, gr.Slider(0, 1, 1, step=0.05, label=f"Weight {number}"))
                            )
                if examples:
                    gr.Examples(examples, [controls["content"], blend[0][0]], cache_examples=False)
            with gr.Column():
                result = gr.Image(
                    label="Result",
                    format="png",
                    interactive=False,
                    height=280,
                    elem_id="result",
                    buttons=["download", "fullscreen"],
                )
                button = gr.Button("Stylize", variant="primary")
                controls |= _settings(gr, list(pipe.settings.all_presets))
                with gr.Accordion("Mask: white is restyled, black is kept", open=False):
                    controls["mask"] = upload("Mask", 160)
        button.click(
            stylize, {*controls.values(), *(part for pair in blend for part in pair)}, result
        )
    return page


def _settings(gr: Any, presets: list[str]) -> dict[str, Any]:
    """The page's sliders and fields, by the names of the pipeline's arguments."""
    controls = {
        "omega": gr.Slider(0, 1, 1, step=0.05, label="Omega", info="0 keeps the content's look")
    }
    with gr.Row():
        controls["content_strength"] = gr.Slider(0, 2, 1, step=0.05, label="Content strength")
        controls["style_strength"] = gr.Slider(0, 2, 1, step=0.05, label="Style strength")
    with gr.Row():
        controls["prompt"] = gr.Textbox("", label="Prompt", scale=2)
        controls["preset"] = gr.Dropdown(presets, value="default", label="Preset", min_width=100)
        controls["seed"] = gr.Number(0, label="Seed", precision=0, minimum=0, min_width=100)
    return controls


def example_pairs(folder: Path | None) -> list[tuple[Image.Image, Image.Image]]:
    """Each image of a user's folder with the next one, or the demo's photos in some styles."""
    if folder:
        images = [load_image(path, 1024).image for path in find_images(folder)[: 2 * _EXAMPLES]]
        if len(images) < 2:
            raise UserError(f"--examples: {folder} holds fewer than 2 images.")
        return list(zip(images[::2], images[1::2], strict=False))
    photos = [load_image(path).image for path in find_images(DEMO / "photos")[:: 2 * _EXAMPLES + 1]]
    chosen = zip(photos[::2], photos[1::2], ("warm", "cold", "sketch", "violet"), strict=False)
    return [(one, to_image(FILTERS[style](to_tensor(other)))) for one, other, style in chosen]


def _saved(examples: Sequence[Sequence[Image.Image]], folder: Path) -> list[list[str]]:
    rows = []
    for row, images in enumerate(examples):
        rows.append([str(folder / f"{role}-{row + 1}.png") for role in ("content", "style")])
        for image, path in zip(images, rows[-1], strict=True):
            image.save(path)
    return rows
