"""The webhook. A notice is stored with the change that it tells of, and removed once it has been delivered."""

import html
import logging
import time

import httpx
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from tiercel_service.store.database import Database
from tiercel_service.store.tables import JobRow, NoticeRow

log = logging.getLogger("tiercel")

FIRST_RETRY_S, _LONGEST_RETRY_S = 1.0, 300.0
_KEPT_S = 3 * 86_400
_LONGEST_DETAIL = 1000  # characters; Slack takes 3,000 in a block


def notify(session: Session, job: JobRow, happening: str, detail: str | None) -> None:
    """Slack reads no markup in a `plain_text` block, and no mention or link where &, < and > are escaped."""
    named = f"{job.name} ({job.id})" if job.name else job.id
    text = f"{job.owner}'s job {named} {happening} at step {job.step:,} of {job.total_steps:,}"
    text += f": {detail[:_LONGEST_DETAIL]}" if detail else ""
    facts = {"job": job.id, "event": happening, "owner": job.owner, "step": job.step, "attempt": job.attempt}
    escaped = html.escape(text, quote=False)
    body = {
        "text": escaped,
        "blocks": [{"type": "section", "text": {"type": "plain_text", "text": escaped[:3000], "emoji": False}}],
        "unfurl_links": False,
        "unfurl_media": False,
        "metadata": {"event_type": f"tiercel_job_{happening}", "event_payload": facts},
    }
    session.add(NoticeRow(time=time.time(), body=body))


class Webhook:
    """Delivers in order, and at least once. The URL is a secret, so no log line has it."""

    def __init__(self, url: str | None, database: Database) -> None:
        self._url, self._database = url, database
        self._retry_at, self._failures = 0.0, 0

    def deliver(self) -> None:
        while time.monotonic() >= self._retry_at:
            with self._database.reading() as session:
                notice = session.scalar(select(NoticeRow).order_by(NoticeRow.id).limit(1))
            if not notice:
                return
            if not self._url or time.time() - notice.time > _KEPT_S or self._post(self._url, notice):
                with self._database.writing() as session:
                    session.execute(delete(NoticeRow).filter_by(id=notice.id))

    def _post(self, url: str, notice: NoticeRow) -> bool:
        """Gives whether to go on to the next."""
        pause = min(FIRST_RETRY_S * 2 ** min(self._failures, 10), _LONGEST_RETRY_S)
        try:
            response = httpx.post(url, json=notice.body, timeout=10)
        except httpx.HTTPError as error:
            fault = type(error).__name__
        else:
            if response.status_code == httpx.codes.BAD_REQUEST:  # it would hold up all later ones
                log.warning("the webhook refuses the notice %a", notice.body["text"])
            if response.is_success or response.status_code == httpx.codes.BAD_REQUEST:
                self._failures = 0
                return True
            fault, asked = f"status {response.status_code}", response.headers.get("Retry-After", "")
            pause = max(pause, min(int(asked), 3600)) if asked.isdecimal() else pause
        log.warning("TIERCEL_WEBHOOK_URL failed (%s); trying again in %.0f s", fault, pause)
        self._retry_at, self._failures = time.monotonic() + pause, self._failures + 1
        return False
