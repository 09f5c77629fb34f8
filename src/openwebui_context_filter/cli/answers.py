"""The shapes of what Open WebUI answers, as far as the commands read it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Answer(BaseModel):
    model_config = ConfigDict(frozen=True)


class Config(Answer):
    version: str
    features: dict[str, Any]


class ChatConfig(Answer):
    compaction: bool | None = Field(default=None, alias="ENABLE_CONTEXT_COMPACTION")


class ListedFunction(Answer):
    id: str
    name: str
    type: str
    is_active: bool
    is_global: bool
    meta: dict[str, Any]


class Function(ListedFunction):
    content: str


class ModelMeta(Answer):
    filter_ids: list[str] | None = Field(default=None, alias="filterIds")


class ModelInfo(Answer):
    meta: ModelMeta | None = None


class ListedModel(Answer):
    id: str
    name: str | None = None
    arena: bool | None = None
    info: ModelInfo | None = None

    @property
    def filter_ids(self) -> list[str]:
        meta = self.info.meta if self.info else None
        return meta.filter_ids or [] if meta else []


class ModelList(Answer):
    data: list[ListedModel]


class ModelRecord(Answer):
    """An update replaces the whole record, so every other field is kept too."""

    model_config = ConfigDict(extra="allow")
    meta: dict[str, Any]
    params: dict[str, Any]
    write_access: bool


class NewChat(Answer):
    id: str = Field(pattern=r"^[\w-]+$")
