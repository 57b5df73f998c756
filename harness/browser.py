"""A headless Chromium, driven by Playwright."""

from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from harness.servers import find_program

DESKTOP_VIEWPORT, PHONE_VIEWPORT = {"width": 1280, "height": 800}, {"width": 390, "height": 780}
# No host name resolves, so neither a page nor Chromium itself can connect beyond loopback.
_DISABLE_DNS_FLAG = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"


class Browser:
    """Occupies the thread's event loop until it is closed, so no async test can run meanwhile."""

    def __init__(self):
        executable_path = find_program("chromium")
        self._playwright = sync_playwright().start()
        self._chromium = self._playwright.chromium.launch(
            executable_path=executable_path,
            args=[_DISABLE_DNS_FLAG, "--disable-gpu", "--disable-quic"],
        )
        expect.set_options(timeout=20_000)

    @contextmanager
    def open_page(self, **options):
        """Yield a page; fail on a JavaScript error, a CSP violation or an external request."""
        errors = []

        def record_console_error(message):
            if message.type == "error" and "Failed to load resource" not in message.text:
                errors.append(message.text)

        def record_external_request(request):
            if urlsplit(request.url).hostname not in (None, "127.0.0.1", "localhost"):
                errors.append(f"external request to {request.url}")

        options = {"viewport": DESKTOP_VIEWPORT, "locale": "en-GB", "timezone_id": "UTC"} | options
        with self._chromium.new_context(**options) as context:
            context.set_default_timeout(20_000)
            context.on("console", record_console_error)
            context.on("request", record_external_request)
            context.on("weberror", lambda error: errors.append(error.error.stack))
            yield context.new_page()
        assert not errors, errors

    def close(self):
        self._chromium.close()
        self._playwright.stop()
