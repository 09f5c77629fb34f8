"""What everyday chats are billed: with a warm cache, one that lapses between turns, and
by Anthropic's rules."""

from harness.gateway import Gateway
from harness.openwebui import Host
from harness.provider import PrefixCache
from harness.scenes import SCENES, Scene

CLAUDE = "claude-routed"


def lapsed_bill(scene):
    total = sum(request.billed for request in scene.gateway.summaries)
    for request in scene.gateway.chats:
        if any(request is opener for opener in scene.openers):
            cache = PrefixCache()
        total += cache.price(request.body)
    return total


def played(host, name, model, scale):
    host.gateway.reset()
    SCENES[name](scene := Scene(host, model, scale))
    chats, summaries = host.gateway.chats, host.gateway.summaries
    return {
        "warm": round(sum(request.billed for request in chats + summaries)),
        "lapsed": round(lapsed_bill(scene)),
        "requests": len(chats),
        "summaries": len(summaries),
        "unseen": scene.unseen,
        "invalid": sum(bool(request.refusal) or request.overflow for request in chats),
    }


def measure(subject, names, version, scale):
    with Gateway() as gateway, Host(version, gateway, **subject.env) as host:
        for model in ("chat", "chat-2", CLAUDE, f"{CLAUDE}-2"):
            host.set_model(model, builtin_tools=True)
        subject.install(host)
        for name in names:
            row, claude = (played(host, name, m, scale) for m in ("chat", CLAUDE))
            faults = {key: row[key] + claude[key] for key in ("unseen", "invalid")}
            named = {"subject": subject.name, "work": name, "host": version}
            yield named | row | faults | {"anthropic": claude["warm"]}
