"""Finds the branch that a user sees in a saved chat's tree of messages."""

from dataclasses import dataclass

from ..plugin.chat.messages import Message

NO_CURRENT = "names no current message that it holds, so its newest branch was replayed"
NO_PARENT = "has lost a message, so only what follows the gap was replayed"


@dataclass(frozen=True)
class Branch:
    """Each of the `flaws` completes "Record 3 ...". `tree` has every branch's messages."""

    messages: list[Message]
    flaws: tuple[str, ...] = ()
    tree: tuple[Message, ...] = ()


def current_branch(history: Message) -> Branch:
    stored = history["messages"]
    if isinstance(stored, list):
        listed = list(filter(None, stored))
        if not any(message.get("parentId") for message in listed):
            return Branch(listed)
        stored = {message["id"]: message for message in listed}
    tree = {key: message for key, message in stored.items() if message}
    current = history.get("currentId", "")
    messages = path_to(current if current in tree else newest_leaf(tree), tree)
    parent = messages[0].get("parentId")
    flaws = [] if current in tree else [NO_CURRENT]
    if parent and parent not in tree:
        flaws.append(NO_PARENT)
    return Branch(messages, tuple(flaws), tuple(tree.values()))


def newest_leaf(tree: dict[str, Message]) -> str:
    """Only leaves are compared, because timestamps are often equal or missing."""
    parents = {message.get("parentId") for message in tree.values()}
    leaves = [key for key in tree if key not in parents] or list(tree)
    return max(reversed(leaves), key=lambda key: float(tree[key].get("timestamp") or 0))


def path_to(leaf: str, tree: dict[str, Message]) -> list[Message]:
    unseen, key = dict(tree), leaf  # each is taken once, so a cycle ends
    path = []
    while message := unseen.pop(key, None):
        path.append(message)
        key = message.get("parentId", "")
    return path[::-1]
