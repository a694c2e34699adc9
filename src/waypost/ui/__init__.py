"""The inspector: a web page for seeing and steering runs, and the JSON API under it."""

try:
    import fastapi  # noqa: F401
    import uvicorn  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"The inspector needs {error.name}. Install it with: pip install 'waypost[ui]'", name=error.name
    ) from None

from waypost.ui.app import create_app
from waypost.ui.question_page import create_question_app
from waypost.ui.server import DEFAULT_PORT, serve, serve_questions

__all__ = ["DEFAULT_PORT", "create_app", "create_question_app", "serve", "serve_questions"]
