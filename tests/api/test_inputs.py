"""Bodies and key files, read without a server."""

import json
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from kserve_llm.api.http.access import ApiKeys
from kserve_llm.api.http.body import parse_json
from kserve_llm.api.openai.chat import ChatRequest
from kserve_llm.api.tgi.schemas import GenerateParameters
from kserve_llm.api.v2.schemas import GenerateRequest
from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, Unauthorized

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]


@pytest.mark.parametrize("schema", [ChatRequest, GenerateParameters, GenerateRequest])
@pytest.mark.parametrize("field", ["stop", "guided_choice", "logits_processors", "logit_bias"])
def test_many_wrong_items_make_few_errors(schema, field):
    with pytest.raises(ValidationError) as caught:
        schema.model_validate({field: {f"a{i}": "b" for i in range(100)} if field == "logit_bias" else [1] * 100})
    assert caught.value.error_count() <= 3
    kinds = [error["type"] for error in caught.value.errors() if error["loc"][0] == field]
    assert kinds
    assert "extra_forbidden" not in kinds


def test_an_object_counts_as_ten_values():
    config = Config(max_json_values=100)
    assert len(parse_json(json.dumps([1] * 100).encode(), config)) == 100
    assert len(parse_json(json.dumps(["{}"] * 100).encode(), config)) == 100
    with pytest.raises(InvalidRequest, match=r"--max_json_values\), got 110"):
        parse_json(json.dumps([{"role": "user"}] * 10).encode(), config)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_key_file_as_people_save_it(tmp_path, encoding):
    (file := tmp_path / "keys").write_text("one \n\n# équipe\n\ttwo", encoding, newline="\r\n")
    keys = ApiKeys(SimpleNamespace(services=[SimpleNamespace(config=Config(api_key_file=str(file)))]))
    assert keys.required
    for key in ("one", "two"):
        keys.check({"x-api-key": key})
    for other in ("", "# équipe", "three"):
        with pytest.raises(Unauthorized):
            keys.check({"x-api-key": other})
