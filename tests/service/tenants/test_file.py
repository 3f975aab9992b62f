"""The tenants file as people write it, and the files of keys as they change."""

import json
import os
from types import SimpleNamespace

import pytest

from kserve_llm.api.http.access import ApiKeys
from kserve_llm.config import Config
from kserve_llm.errors import StartupError, Unauthorized
from kserve_llm.service.tenants.file import parse_tenants
from kserve_llm.tenant import DEFAULT_TENANT, Tenant

RED = Tenant("red", weight=2, adapters=("a",), manage_adapters=False)
PLAIN = "tenants:\n  red:\n    keys: [k]\n    weight: 2\n    adapters: [a]\n"


def keys_of(**files):
    config = Config(**{flag: str(path) for flag, path in files.items()})
    return ApiKeys(SimpleNamespace(services=[SimpleNamespace(config=config)]))


def tenant_of(keys, key):
    try:
        return keys.check({"x-api-key": key}).tenant
    except Unauthorized:
        return None


async def settle(keys):
    await keys.reload()
    await keys.reload()


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace(" ", "\xa0").encode(),
        PLAIN.replace("  ", "\t").encode(),
        b"---\ntenants:\n  red:\n    keys: k  # Ann's\n    weight: '2'\n    adapters: a\n    tokens_per_minute:\n",
        json.dumps({"tenants": {"red": {"keys": ["k"], "weight": 2.0, "adapters": ["a"]}}}, indent="\t").encode(),
        b"tenants:\n  keyless: &usual {weight: 2, adapters: [a]}\n  red: {<<: *usual, keys: [k]}\n",
    ],
)
def test_a_file_means_the_same_however_it_was_saved(tmp_path, content):
    (file := tmp_path / "tenants").write_bytes(content)
    assert tenant_of(keys_of(tenants_file=file), "k") == RED


def test_names_and_keys_stay_as_they_were_written():
    found = parse_tenants("tenants: {no: {keys: [0123, 1e3, on], manage_adapters: yes}}")
    assert found == dict.fromkeys(["0123", "1e3", "on"], Tenant("no"))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("secret", "must hold only `tenants`"),
        ("tenants: [secret]", "must hold only `tenants`"),
        ("tenants: {red: {keys: [secret", "is not valid YAML or JSON in line 1"),
        ("tenants: {red: {keys: !!int secret}}", "is not valid YAML"),
        ("```yaml\ntenants: {red: {keys: secret}}\n```", "remove the lines of backticks"),
        ("tenants:\n\tred:\n  keys: secret", "indent with spaces"),
        ("tenants: {red: {key: secret}}", "no other settings than keys, weight"),
        ("tenants: {red: {keys: secret, weight: 0}}", "invalid red.weight"),
        ("tenants: {red: {keys: secret, weight: nan}}", "invalid red.weight"),
        ("tenants: {red: {keys: secret, tokens_per_minute: 10k}}", "invalid red.tokens_per_minute"),
        ("tenants: {red: {keys: secret, tokens_per_minute: 20.000}}", "a dot in red.tokens_per_minute"),
        ("tenants: {red: {keys: secret, cache_group: a/b}}", "invalid red.cache_group"),
        ("tenants: {red: {keys: 'secret, other'}}", "run together in red.keys"),
        ("tenants: {red: {keys: secret other}}", "a space inside one of red.keys"),
        ("tenants: {red: {keys: secret, adapters: 'a, b'}}", "run together in red.adapters"),
        ("tenants:\n  red:\n    keys: secret\n    adapters:\n    # - a", "empty `adapters` in line 4"),
        ("tenants:\n  red: {keys: secret}\n  red: {keys: other}", "repeats a name in line 3"),
        ("tenants: {red: {keys: secret}, blue: {keys: secret}}", "one key to both red and blue"),
        ("tenants: {default: {keys: secret}}", "must not name a tenant default"),
        ("tenants: {a/b: {keys: secret}}", "must name tenant number 1"),
    ],
)
def test_a_fault_is_named_and_no_key_is_quoted(text, problem):
    with pytest.raises(ValueError, match=problem) as caught:
        parse_tenants(text)
    assert "secret" not in str(caught.value)


def test_a_comment_after_a_key_stays_part_of_it_and_gets_a_warning(tmp_path, caplog):
    (file := tmp_path / "keys").write_text("# Ann\nfirst#1\nsecret # Bob\n")
    keys = keys_of(api_key_file=file)
    assert [tenant_of(keys, key) for key in ("first#1", "secret # Bob", "secret")] == [DEFAULT_TENANT] * 2 + [None]
    (warning,) = caplog.messages
    assert ("comment at key number 2" in warning, "secret" in warning) == (True, False)


def test_a_key_in_both_files_stops_the_start(tmp_path):
    (tmp_path / "keys").write_text("k")
    (tmp_path / "tenants").write_text(PLAIN)
    with pytest.raises(StartupError, match="gives red a key that default has too"):
        keys_of(api_key_file=tmp_path / "keys", tenants_file=tmp_path / "tenants")


async def test_a_file_that_is_still_being_written_is_not_taken(tmp_path):
    (file := tmp_path / "tenants").write_text(PLAIN)
    keys = keys_of(tenants_file=file)
    file.write_text(PLAIN.partition("    adapters")[0])  # this much would allow every adapter
    await keys.reload()
    assert tenant_of(keys, "k") == RED
    file.write_text(PLAIN.replace("[k]", "[new]"))
    await settle(keys)
    assert (tenant_of(keys, "k"), tenant_of(keys, "new")) == (None, RED)


@pytest.mark.parametrize("content", [None, b"", b"# nobody\n", b"\xff\xfd\xfc", "a # b\nkéy".encode()])
async def test_a_bad_key_file_keeps_the_old_keys_and_is_reported_once(tmp_path, caplog, content):
    (file := tmp_path / "keys").write_text("old")
    keys = keys_of(api_key_file=file)
    file.unlink() if content is None else file.write_bytes(content)
    await settle(keys)
    await settle(keys)
    assert (tenant_of(keys, "old"), tenant_of(keys, "")) == (DEFAULT_TENANT, None)
    assert ["The old keys stay valid" in message for message in caplog.messages] == [True]
    file.write_text("new")
    await settle(keys)
    assert (tenant_of(keys, "old"), tenant_of(keys, "new")) == (None, DEFAULT_TENANT)


async def test_keys_from_a_pipe_are_read_once(caplog):
    """As with --api_key_file <(pass show key)."""
    reading, writing = os.pipe()
    with open(reading):
        with open(writing, "w") as pipe:
            pipe.write("piped")
        keys = keys_of(api_key_file=f"/dev/fd/{reading}")
        await settle(keys)
    assert (tenant_of(keys, "piped"), keys.stale, caplog.messages) == (DEFAULT_TENANT, False, [])
