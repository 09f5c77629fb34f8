"""Evidence recall on a LoCoMo file: how much of a question's evidence one search shows."""

import gzip
import json
import re
import statistics

from harness.plugin import load


async def measure(path):
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        samples = json.load(file)
    subject, shares = load().Filter(), []
    subject.valves = subject.Valves(recall="always")
    for sample in samples:
        talk = sample["conversation"]
        lines = [
            line
            for key in talk
            if re.fullmatch(r"session_\d+", key)
            for line in talk[key]
        ]
        texts = {line["dia_id"]: line["text"] for line in lines}
        roles = {talk["speaker_a"]: "user", talk["speaker_b"]: "assistant"}
        messages = [
            {"role": roles[line["speaker"]], "content": line["text"]} for line in lines
        ]
        body = {
            "stream": True,
            "messages": [*messages, {"role": "user", "content": "Go on."}],
        }
        metadata = {"chat_id": sample["sample_id"], "message_id": "m"}
        await subject.request(body, __metadata__=metadata)
        search = metadata["tools"]["recall_context"]["callable"]
        for item in sample["qa"]:
            evidence = [texts[key] for key in item["evidence"] if key in texts]
            if evidence and item["category"] != 5:
                answer = await search(query=item["question"])
                shares.append(sum(text in answer for text in evidence) / len(evidence))
    return {
        "questions": len(shares),
        "evidence recall": round(statistics.mean(shares), 3),
    }
