"""Which URLs are fetched. Every host here is a loopback server of the test's own."""

import contextlib
import http.server
import threading
import urllib.parse

import pytest

from kserve_llm.errors import InvalidRequest, StartupError
from tests.support.images import data_url, file_of, picture

pytestmark = pytest.mark.usefixtures("only_loopback")
PNG = file_of(picture())


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        path, _, target = self.path.partition("?")
        if path == "/slow":
            return self.server.closing.wait()
        self.send_response_only({"/to": 302, "/loop": 307, "/missing": 404}.get(path, 200))
        self.send_header("location", urllib.parse.unquote(target) or "/loop")
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(PNG)
            while path == "/endless":
                self.wfile.write(PNG)


@contextlib.contextmanager
def image_host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.closing, server.host = [], threading.Event(), f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def allowed():
    with image_host() as server:
        yield server


@pytest.fixture
def other():
    with image_host() as server:
        yield server


async def test_nothing_is_fetched_by_default(read, other):
    with pytest.raises(InvalidRequest, match="--allow_image_hosts does not allow"):
        await read(other.url)
    assert other.paths == []


async def test_an_allowed_host_gives_the_same_image_as_a_data_url(read, allowed, other):
    urls = [data_url(PNG), allowed.url, f"{allowed.url}/to?/relative", f"{allowed.url}/to?{other.url}/there"]
    images = await read(*urls, allow_image_hosts=[allowed.host, other.host])
    assert len({each.image.digest for each in images}) == 1
    assert other.paths == ["/there"]


@pytest.mark.parametrize(
    "url",
    [
        "http://{other}/",
        "http://{allowed}@{other}/",
        "http://{other}/#@{allowed}",
        "http://{allowed}/to?http://{other}/",
        "http://{allowed}/to?//{other}/",
        "http://{allowed}/to?/to?http://{other}/",
    ],
)
async def test_another_host_is_not_asked_even_after_a_redirect(read, allowed, other, url):
    with pytest.raises(InvalidRequest, match=f"'{other.host}', which --allow_image_hosts does not allow"):
        await read(url.format(allowed=allowed.host, other=other.host), allow_image_hosts=[allowed.host])
    assert other.paths == []


async def test_a_path_is_never_opened(read, allowed, tmp_path):
    (file := tmp_path / "picture.png").write_bytes(PNG)
    for url in (str(file), file.as_uri(), f"{allowed.url}/to?{file.as_uri()}"):
        with pytest.raises(InvalidRequest, match=r"must have a data: URL|does not allow"):
            await read(url, allow_image_hosts=[allowed.host])


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/missing", "answered 404"),
        ("/loop", "more than 5 times"),
        ("/endless", "--max_image_bytes"),
        ("/slow", "took"),
    ],
)
async def test_a_host_that_misbehaves_gets_the_request_refused(read, allowed, monkeypatch, path, words):
    if path == "/slow":
        monkeypatch.setattr("kserve_llm.service.images.fetch._SECONDS", 0.05)
    with pytest.raises(InvalidRequest, match=words):
        await read(allowed.url + path, allow_image_hosts=[allowed.host], max_image_bytes="64Ki")


@pytest.mark.parametrize(
    ("url", "is_allowed"),
    [
        ("http://images.test/a", True),
        ("http://IMAGES.test:80/a", True),
        ("http://a.b.cdn.test/a", True),
        ("http://images.test:81/a", False),
        ("http://a.images.test/a", False),
        ("http://images.test.other.test/a", False),
        ("http://mycdn.test/a", False),
        ("http://cdn.test/a", False),
    ],
)
async def test_names_match_whole_labels_and_ports(read, allowed, monkeypatch, url, is_allowed):
    """The loopback server stands in as the proxy, so no name is looked up."""
    monkeypatch.setenv("http_proxy", allowed.url)
    monkeypatch.setenv("no_proxy", "")
    with contextlib.nullcontext() if is_allowed else pytest.raises(InvalidRequest, match="does not allow"):
        await read(url, allow_image_hosts=["Images.test", "*.cdn.test"])
    assert len(allowed.paths) == is_allowed


@pytest.mark.parametrize("host", ["*", "https://images.test", "images.test/a", ""])
async def test_the_flag_takes_only_hosts(read, host):
    with pytest.raises(StartupError, match="--allow_image_hosts takes hosts"):
        await read(allow_image_hosts=[host])
