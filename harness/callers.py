"""Those who talk to a host besides the admin's saved chat, and the models that they use."""

import copy
import uuid

import httpx

from .openwebui import until


def add_model(host, url, key="own-key", name=None):
    """A connection with one model, open to all users. Returns the model's id, which is
    new unless it is named, so that nothing learned about another applies to it."""
    name = name or f"model-{uuid.uuid4().hex[:8]}"
    host.set_connections((url, key, {"model_ids": [name]}))
    # 0.9.1 caches the list for a second, even when asked to refresh it.
    until(lambda: name in str(host.get("/api/models?refresh=true")))
    host.set_model(name)
    everyone = {"principal_type": "user", "principal_id": "*", "permission": "read"}
    form = {"id": name, "access_grants": [everyone]}
    host.post("/api/v1/models/model/access/update", form)
    return name


def as_new_user(host):
    """The same host, signed in as someone who is no admin."""
    account = {"name": "User", "email": f"{uuid.uuid4().hex}@example.com"}
    account |= {"password": "only-for-tests-2", "role": "user"}
    host.settle()  # which needs an admin the first time
    seen = copy.copy(host)
    seen.account = account
    seen.token = host.post("/api/v1/auths/add", account)["token"]
    seen.http = httpx.Client(base_url=host.url, timeout=300, trust_env=False)
    seen.http.headers["Authorization"] = f"Bearer {seen.token}"
    return seen


class ApiCaller:
    """A client that has no chat in the host, and sends its whole history each time."""

    def __init__(self, host, model, **body):
        self.host, self.body = host, {"model": model} | body

    def send(self, messages):
        body = self.body | {"messages": messages}
        response = self.host.http.post("/api/chat/completions", json=body)
        self.host.settle()
        return response


class TemporaryChat(ApiCaller):
    """As the web page drives one: with ids, and with the history from the browser."""

    def __init__(self, host, model):
        prefix = "local" if host.version.startswith("0.9.") else "temporary"
        super().__init__(host, model, stream=True, session_id="s")
        self.body |= {"chat_id": f"{prefix}:s"}
        self.reply_ids = {}

    def send(self, messages):
        """It follows the latest reply that was given at that depth."""
        depth = sum(message["role"] == "user" for message in messages)
        parent, self.reply_ids[depth] = self.reply_ids.get(depth - 1), str(uuid.uuid4())
        question = messages[-1] | {"id": str(uuid.uuid4()), "parentId": parent}
        self.body |= {"id": self.reply_ids[depth], "parent_id": parent}
        self.body |= {"user_message": question}
        return super().send(messages)
