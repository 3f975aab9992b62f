"""The parameters that choose an adapter, which V2 and TGI share."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, field_validator

from kserve_llm.api.fields.base import Float, Int, RequestSchema
from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.service.catalog import Target
from kserve_llm.service.request import AdapterRef

_MOST_MERGED = 16


class MergedAdapters(RequestSchema):
    """Adapters of one rank, merged as by peft's `add_weighted_adapter` with the `linear` combination."""

    ids: list[str] = Field(min_length=1, max_length=_MOST_MERGED)
    """Names, each maybe followed by `/<version>`."""
    weights: list[Float] | None = Field(None, max_length=_MOST_MERGED)
    """One for each adapter. By default each is 1."""
    merge_strategy: Literal["linear"] = "linear"
    """Only `linear` is supported."""
    density: Float = Field(1.0, ge=0, le=1)
    """LoRAX's client always sends it. As in LoRAX, a linear merge prunes nothing."""
    majority_sign_method: Literal["total", "frequency"] = "total"
    """As in LoRAX, a linear merge elects no signs."""


class AdapterFields(RequestSchema):
    """Which adapter answers."""

    adapter_id: str | None = None
    """The LoRA adapter, as `<name>` or `<name>/<version>`. Empty, or the model's own name, means none."""
    adapter_source: Literal["local", "pbase", "hub"] | None = None
    """`local` and `pbase` look only among the server's own adapters, `hub` only on the hub. By default both."""
    adapter_version: Int | str | None = None
    """A version's folder, or a revision on the hub. By default the newest."""
    lora_name: str | None = None
    """Triton's name for `adapter_id`."""
    merged_adapters: MergedAdapters | None = None
    """Several adapters as one, in place of `adapter_id`."""
    api_token: str | None = Field(None, repr=False, exclude=True)
    """Refused unless empty: the server reaches the hub with its own HF_TOKEN."""

    @field_validator("api_token", mode="before")
    @classmethod
    def _refuse_token(cls, token: Any) -> None:
        if token != "":  # before the type's check, whose error would quote it
            raise ValueError("is not supported: the server reaches the hub with its own HF_TOKEN")

    def adapters(self, target: Target) -> Sequence[AdapterRef]:
        """What these fields name, or else the adapter that the route names."""
        if self.adapter_id and self.lora_name and self.adapter_id != self.lora_name:
            raise InvalidRequest("names another adapter than `adapter_id`", field="lora_name")
        name = self.adapter_id or self.lora_name
        version = None if self.adapter_version in (None, "") else str(self.adapter_version)
        if merged := self.merged_adapters:
            if name or version or target.adapters:
                raise InvalidRequest("cannot be combined with another adapter or version", field="merged_adapters")
            weights = merged.weights or [1.0] * len(merged.ids)
            if len(weights) != len(merged.ids):
                message = f"must have one weight for each of the {len(merged.ids)} ids, got {len(weights)}"
                raise InvalidRequest(message, field="merged_adapters.weights")
            pairs = zip(merged.ids, weights, strict=True)
            return [AdapterRef(each, None, self.adapter_source, weight) for each, weight in pairs]
        if target.adapters:
            own = target.adapters[0]
            if name and name not in (own.name, f"{own.name}/{target.version}"):
                raise InvalidRequest(f"is {excerpt(name)}, but the route names {own.name}", field="adapter_id")
            if version not in (None, target.version):
                message = f"is {excerpt(version)}, but the route serves version {target.version}"
                raise InvalidRequest(message, field="adapter_version")
            return target.adapters
        config = target.service.config
        if name and name not in (target.service.name, config.model_id, *config.model_alias):
            return [AdapterRef(name, version, self.adapter_source)]
        if version:
            raise InvalidRequest("needs an adapter in `adapter_id`", field="adapter_version")
        return ()
