"""The page's server. It keeps nothing: the browser holds the pictures, and sends them each time."""

import asyncio
import logging
import secrets
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from aiohttp import web

from scadapter.configs.errors import UserError, explain
from scadapter.configs.registry import find_method
from scadapter.data.imaging.images import find_images, to_jpeg
from scadapter.models.inference.pipeline import SCAdapterPipeline
from scadapter.pipelines.commands.stylize import StylizeJob
from scadapter.pipelines.commands.ui.form import FieldError, Form, draw_form, read_upload
from scadapter.pipelines.standins import PAINTER, STYDIFF

log = logging.getLogger(__name__)
HOST = "127.0.0.1"
_MAX_UPLOAD = 500 * 10**6  # Bytes of one request.
_EXAMPLES, _PREVIEW = 4, 512
type Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on port {port}: {error}. Give another --port.") from None


def example_files(folder: Path | None) -> list[Path]:
    """A content, a style, a content and so on: a user's folder, or photos and paintings of ours."""
    if not folder:
        pairs = zip(*map(find_images, (PAINTER / "held-out", STYDIFF / "paintings")), strict=False)
        return [*pair for pair in pairs][: 2 * _EXAMPLES]
    images = find_images(folder)[: 2 * _EXAMPLES]
    if len(images) < 2:
        raise UserError(f"--examples: {folder} holds fewer than 2 images.")
    return images[: len(images) // 2 * 2]


def serve(
    pipe: SCAdapterPipeline, job: StylizeJob, listener: socket.socket, examples: list[Path]
) -> None:
    """`job` names the adapter and its models. Each request fills in the rest."""
    server = _PageServer(pipe, job, examples)
    app = web.Application(client_max_size=_MAX_UPLOAD, middlewares=[server.guard])
    app.router.add_get("/", server.page)
    app.router.add_get("/adapter", server.describe)
    app.router.add_get(r"/example/{number:\d{1,2}}", server.example)
    app.router.add_post("/preview", server.preview)
    app.router.add_post("/stylize", server.stylize)
    # After the #, the key is in no request's address, and so in no log.
    address = f"http://{HOST}:{listener.getsockname()[1]}/#{server.key}"
    log.info("The page is at %s\nOnly that whole address gets in. Ctrl-C ends it.", address)
    web.run_app(app, sock=listener, print=None, access_log=None, shutdown_timeout=1)


class _PageServer:
    def __init__(self, pipe: SCAdapterPipeline, job: StylizeJob, examples: list[Path]) -> None:
        self.pipe, self.job, self.examples = pipe, job, examples
        self.key = secrets.token_urlsafe()
        self._drawing = ThreadPoolExecutor(1)  # A pipeline draws one picture at a time.

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Every user of a shared node can reach loopback, so only the empty page needs no key."""
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path != "/" and not secrets.compare_digest(given, self.key.encode()):
            return _refusal(
                "This address has no key, or one from before a restart. Paste the whole address "
                "that `scadapter ui` printed into this tab: your pictures and settings stay.",
                status=403,
            )
        try:
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            return _refusal(f"The pictures are over {_MAX_UPLOAD // 10**6} MB together.")
        except FieldError as error:
            return _refusal(str(error), error.field)
        except web.HTTPException:
            raise
        except Exception as error:
            if not (message := explain(error)):
                log.exception("A request failed.")
            return _refusal(message or "It failed unexpectedly. The terminal has the details.")

    async def page(self, _: web.Request) -> web.StreamResponse:
        return web.FileResponse(
            Path(__file__).with_name("page.html"), headers={"Cache-Control": "no-cache"}
        )

    async def describe(self, _: web.Request) -> web.StreamResponse:
        settings, folder = self.pipe.settings, self.job.adapter.resolve()
        return web.json_response(
            {
                "name": folder.parent.name if folder.name == "export" else folder.name,
                "about": f"{find_method(settings.method).title} on {settings.models.backbone}",
                "resolution": settings.resolution,
                "presets": {name: one.model_dump() for name, one in settings.all_presets.items()},
                "controls": [
                    name for name in ("canny", "tile", "grey") if getattr(settings.models, name)
                ],
                "examples": [path.name for path in self.examples],
            }
        )

    async def example(self, request: web.Request) -> web.StreamResponse:
        if (number := int(request.match_info["number"])) >= len(self.examples):
            raise web.HTTPNotFound
        return web.FileResponse(self.examples[number])

    async def preview(self, request: web.Request) -> web.StreamResponse:
        """The picture as we read it. A browser cannot show HEIC or TIFF."""
        async with _received(request) as form:
            image = await asyncio.to_thread(read_upload, form, "picture", _PREVIEW)
        return web.Response(body=to_jpeg(image.image, 85), content_type="image/jpeg")

    async def stylize(self, request: web.Request) -> web.StreamResponse:
        async with _received(request) as form:
            loop = asyncio.get_running_loop()
            result = await loop.run_in_executor(self._drawing, draw_form, self.pipe, self.job, form)
        return web.json_response(result)


@asynccontextmanager
async def _received(request: web.Request) -> AsyncIterator[Form]:
    """Uploads lie in a folder that only this user can read, until the request is answered."""
    form = Form({}, {}, {})
    with tempfile.TemporaryDirectory(prefix="scadapter-ui-") as folder:
        value: Any
        for number, (field, value) in enumerate((await request.post()).items()):
            if isinstance(value, web.FileField):
                form.files[field], form.names[field] = Path(folder, str(number)), value.filename
                with value.file:
                    form.files[field].write_bytes(value.file.read())
            elif isinstance(value, str):
                form.texts[field] = value
        yield form


def _refusal(message: str, field: str = "", status: int = 400) -> web.Response:
    return web.json_response({"field": field, "message": message}, status=status)
