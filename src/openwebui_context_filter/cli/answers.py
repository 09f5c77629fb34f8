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
    connection_type: str | None = None
    info: ModelInfo | None = None

    @property
    def filter_ids(self) -> list[str]:
        meta = self.info.meta if self.info else None
        return meta.filter_ids or [] if meta else []


class ModelList(Answer):
    data: list[ListedModel]


class TaskConfig(Answer):
    local_model: str | None = Field(default=None, alias="TASK_MODEL")
    external_model: str | None = Field(default=None, alias="TASK_MODEL_EXTERNAL")
    titles: bool = Field(default=False, alias="ENABLE_TITLE_GENERATION")
    tags: bool = Field(default=False, alias="ENABLE_TAGS_GENERATION")
    follow_ups: bool = Field(default=False, alias="ENABLE_FOLLOW_UP_GENERATION")

    @property
    def tasks(self) -> list[str]:
        switches = {
            "titles": self.titles,
            "tags": self.tags,
            "follow-ups": self.follow_ups,
        }
        return [name for name, is_on in switches.items() if is_on]

    def model_for(self, model: ListedModel) -> str | None:
        is_local = model.connection_type == "local"
        return self.local_model if is_local else self.external_model


class ModelRecord(Answer):
    """An update replaces the whole record, so every other field is kept too."""

    model_config = ConfigDict(extra="allow")
    meta: dict[str, Any]
    params: dict[str, Any]
    write_access: bool


class NewChat(Answer):
    id: str = Field(pattern=r"^[\w-]+$")
