"""Refunds that someone approves from a link in a chat.

Set CHAT_WEBHOOK_URL to an incoming webhook that takes Slack's format, and LINKS_URL to where people reach the first
command. Then, each in a terminal of its own:

    waypost links
    waypost worker examples/chat_approvals.py --on-question ask_in_chat --on-finish report_in_chat
    waypost start examples/chat_approvals.py --set customer=Ada --set amount=120
"""

import asyncio
import html
import json
import os
import urllib.request

from waypost import FinishNotice, QuestionNotice, WorkflowBuilder, WorkflowFunctionContext

DAY_MS = 24 * 3_600_000


async def refund(ctx: WorkflowFunctionContext) -> str:
    return f"Refunded {ctx.state['amount']} to {ctx.state['customer']}."


refunds = (
    WorkflowBuilder("refunds")
    .add_step(refund)
    .interrupt_before("refund", reason="Approve this refund?", show=["customer", "amount"])
    .build()
)


async def ask_in_chat(notice: QuestionNotice) -> None:
    if notice.is_open:
        base_url = os.environ.get("LINKS_URL", "http://127.0.0.1:7879")
        link = await notice.client.question_link(notice.run_id, notice.interrupt_id, base_url, expires_ms=DAY_MS)
        await asyncio.to_thread(post, f"{notice.interrupt.reason} {link}", notice.key)


def report_in_chat(notice: FinishNotice) -> None:
    post(notice.result.text or f"A refund ended as {notice.status}.", notice.key)


def post(text: str, key: str) -> None:
    """It raises unless the chat took the message, so the worker tries again."""
    body = json.dumps({"text": html.escape(text, quote=False)})  # Or a customer named <!channel> would alert everyone.
    headers = {"Content-Type": "application/json", "Idempotency-Key": key}
    request = urllib.request.Request(os.environ["CHAT_WEBHOOK_URL"], body.encode(), headers)
    urllib.request.urlopen(request, timeout=10).close()
