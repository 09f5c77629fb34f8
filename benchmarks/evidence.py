"""Evidence recall on a LoCoMo file: how much of a question's evidence the model is shown."""

import gzip
import json
import re
import statistics
from typing import NamedTuple

from harness.gateway import Gateway, Request
from harness.openwebui import NEWEST, Chat, Host
from harness.plugin import load
from harness.workloads import Workload, call

DOCUMENT_WINDOW = 16_000
DOCUMENT_VALVES = {"context_window": DOCUMENT_WINDOW}
# The user's words would otherwise stay, and they hold half of the evidence.
CHAT_VALVES = {"keep_user_tokens": 0}
HOST_WITHOUT_RECALL_TOOL = "0.11.0"
UNANSWERABLE = 5  # a category of questions


class Question(NamedTuple):
    text: str
    evidence: list[str]
    history: list[dict]  # the conversation that it is about

    @property
    def messages(self):
        return [*self.history, {"role": "user", "content": self.text}]

    def share_in(self, shown):
        return sum(line in shown for line in self.evidence) / len(self.evidence)


def lines_of(sample):
    talk = sample["conversation"]
    sessions = (talk[key] for key in talk if re.fullmatch(r"session_\d+", key))
    return [line for session in sessions for line in session]


def questions_of(sample):
    lines, talk = lines_of(sample), sample["conversation"]
    texts = {line["dia_id"]: line["text"].strip() for line in lines}
    roles = {talk["speaker_a"]: "user", talk["speaker_b"]: "assistant"}
    history = [
        {"role": roles[line["speaker"]], "content": line["text"]} for line in lines
    ]
    for item in sample["qa"]:
        evidence = [texts[key] for key in item["evidence"] if key in texts]
        if evidence and item["category"] != UNANSWERABLE:
            yield Question(item["question"], evidence, history)


def read(path, every):
    """Every nth question, and all the conversations as one document."""
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        samples = json.load(file)
    questions = [question for sample in samples for question in questions_of(sample)]
    lines = (line for sample in samples for line in lines_of(sample))
    document = "\n".join(f"{line['speaker']}: {line['text']}" for line in lines)
    return questions[::every], document


def row(measure, version, questions, shown):
    shares = list(map(Question.share_in, questions, shown))
    return {
        "measure": measure,
        "host": version,
        "questions": len(shares),
        "evidence recall": round(statistics.mean(shares), 3),
    }


def configured(module, valves):
    subject = module.Filter()
    subject.valves = subject.Valves(**valves)
    return subject


async def filtered(subject, messages, metadata):
    """The request that the filter makes of these messages."""
    body = {"model": "chat", "stream": True, "messages": messages}
    return Request("", {}, await subject.request(body, __metadata__=metadata))


async def measure_quickly(questions, document):
    """With no host."""
    module = load()
    module.VOCABULARY.load().join()

    async def in_document(question):
        source = f'<source id="1" name="talks.txt">{document}</source>'
        text = f"<context>\n{source}\n</context>\n{question.text}"
        messages = [{"role": "user", "content": text}]
        return (await filtered(configured(module, DOCUMENT_VALVES), messages, {})).text

    async def in_chat(question):
        return (
            await filtered(configured(module, CHAT_VALVES), question.messages, {})
        ).text

    async def searched(question, **valves):
        """The request, and the tool's answer."""
        metadata, asked = {"chat_id": "c", "message_id": "m"}, {"query": question.text}
        subject = configured(module, valves | CHAT_VALVES | {"recall": "always"})
        first = await filtered(subject, question.messages, metadata)
        receipt = await metadata["tools"]["recall_context"]["callable"](**asked)
        made = call("recall_context", asked)
        loop = [
            {"role": "assistant", "content": "", "tool_calls": [made]},
            {"role": "tool", "tool_call_id": made["id"], "content": receipt},
        ]
        second = await filtered(subject, first.messages + loop, metadata)
        return first.text, second.messages[-1]["content"]

    async def in_answer_or_request(question):
        return "\n".join(await searched(question))

    async def in_answer(question):
        _, answer = await searched(question, max_recent_turns=0)
        return answer

    for measure, shown in {
        "document": in_document,
        "chat, no tool": in_chat,
        "tool or request": in_answer_or_request,
        "tool alone": in_answer,
    }.items():
        yield row(measure, None, questions, [await shown(each) for each in questions])


def measure_on_host(measure, version, valves, questions, chat_for):
    """Each question is asked in a chat of its own."""
    with Gateway() as gateway, Host(version, gateway) as host:
        gateway.window = valves.get("context_window", gateway.window)
        host.set_model("chat")
        host.set_tools(Workload())
        host.add_function()
        host.set_valves(**valves)
        requests = [chat_for(host, each).send(each.text) for each in questions]
    figures = row(measure, version, questions, [request.text for request in requests])
    return figures | {"overflows": sum(request.overflow for request in requests)}


def measure(questions, document):
    """Through a real Open WebUI."""

    def with_document(host, question):
        chat = Chat(host)
        chat.attach("talks.txt", document)
        return chat

    def with_history(host, question):
        return Chat(host, history=question.history)

    yield measure_on_host("document", NEWEST, DOCUMENT_VALVES, questions, with_document)
    yield measure_on_host(
        "chat, no tool", HOST_WITHOUT_RECALL_TOOL, CHAT_VALVES, questions, with_history
    )
