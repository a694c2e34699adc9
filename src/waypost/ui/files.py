"""Serving files: the pages' own, and attachments."""

import mimetypes
from pathlib import Path

from fastapi import HTTPException, Response

from waypost.history.attachments import Attachment

STATIC = Path(__file__).with_name("static")

mimetypes.add_type("text/javascript", ".js")  # Windows may call it text/plain, which no browser will run.


async def download(attachment: Attachment | None) -> Response:
    """Never under its own media type, since a browser would run the scripts in HTML or SVG as the page's own."""
    if attachment is None:
        raise HTTPException(404, "There is no such attachment.")
    headers = {"Content-Disposition": "attachment"}
    return Response(await attachment.read(), media_type="application/octet-stream", headers=headers)
