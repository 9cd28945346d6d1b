"""An agent written with the `openai` client. It asks a subagent for a draft, and then has the draft shortened."""

from openai import OpenAI


def ask(client: OpenAI, model: str, text: str, max_tokens: int) -> str:
    messages = [{"role": "user", "content": text}]
    reply = client.chat.completions.create(model=model, messages=messages, max_tokens=max_tokens)
    return reply.choices[0].message.content or ""


def solve(client: OpenAI, model: str, prompt: str, answer: str) -> dict:
    draft = ask(client, model, prompt, max_tokens=14)
    final = ask(client, model, f"{draft}\n\nWhich city is that?", max_tokens=10)
    return {"reward": answer in final, "draft_is_right": answer in draft}
