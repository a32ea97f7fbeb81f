import shutil

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE = ["--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium or Chrome on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        # MLflow draws its parallel coordinates with WebGL.
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*OFFLINE, "--enable-unsafe-swiftshader"])


@pytest.fixture
def page(browser, tmp_path):
    """Leaves a picture of how it last looked in the test's folder."""
    with browser.new_context(viewport={"width": 1400, "height": 1000}) as context:
        context.set_default_timeout(90_000)
        yield (page := context.new_page())
        page.screenshot(path=tmp_path / "page.png")
