"""The console's server: loopback only, behind a login, and closed to other pages in the browser."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flask import Blueprint, Flask, Response, abort, g, redirect, render_template, request, url_for
from jinja2 import ChoiceLoader, PackageLoader, StrictUndefined
from waitress.server import create_server
from waitress.wasyncore import close_all
from werkzeug.exceptions import HTTPException

from veilfed import SOFTWARE
from veilfed.console import organiser_pages, site_pages
from veilfed.console.logins import Visits
from veilfed.deployment.home import Home
from veilfed.deployment.standing.inbox import FAULTS
from veilfed.errors import VeilfedError

HOST, COOKIE = "127.0.0.1", "veilfed"
MAX_FORM_BYTES = 64 * 1024
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; img-src data:; style-src 'unsafe-inline'; form-action 'self'; "
        "frame-ancestors 'none'; base-uri 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def console_app(home: Home) -> Flask:
    """A home with an account gets a site's pages, and any other the view of the federation."""
    app, visits = Flask(__name__, static_folder=None), Visits(home)
    # A page whose own host name has been pointed at this machine is not the console.
    app.config.update(TRUSTED_HOSTS=[HOST, "localhost"], MAX_CONTENT_LENGTH=MAX_FORM_BYTES)
    app.jinja_options = {"undefined": StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    app.jinja_loader = ChoiceLoader([PackageLoader(f"veilfed.{n}") for n in ("console", "reports")])
    own = site_pages if home.account.exists() else organiser_pages
    app.jinja_env.globals.update(party=home.identity.name, software=SOFTWARE, menu=own.MENU)
    pages = Blueprint("pages", __name__, url_prefix="/in/<key>")
    own.add_to(pages)

    @app.before_request
    def refuse_other_pages() -> None:
        g.visit, g.home = None, Home(home.path)  # read afresh, as its keys can be renewed
        if request.method == "POST" and request.origin != request.host_url.rstrip("/"):
            abort(403, "This form was not sent from the console's own page.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @pages.url_value_preprocessor
    def take_key(_: str | None, values: dict[str, Any] | None) -> None:
        g.key = (values or {}).pop("key")

    @pages.url_defaults
    def give_key(_: str, values: dict[str, Any]) -> None:
        values["key"] = g.visit.key

    @pages.before_request
    def need_login() -> Any:
        g.visit = visits.find(g.key, request.cookies.get(COOKIE, ""))
        return None if g.visit else redirect(url_for("log_in", ended=1))

    @app.route("/", methods=["GET", "POST"])
    def log_in() -> Any:
        if request.method != "POST":
            problem = "Your session has ended, and nothing was changed." * ("ended" in request.args)
            return render_template("login.html", problem=problem)
        try:
            g.visit = visits.log_in(request.form.get("name", ""), request.form.get("password", ""))
        except VeilfedError as error:
            return render_template("login.html", problem=str(error)), 401
        response = redirect(first := url_for("pages.first"))
        response.set_cookie(COOKIE, g.visit.cookie, path=first, httponly=True, samesite="Strict")
        return response

    @pages.post("/leave")
    def log_out() -> Any:
        visits.log_out(g.visit)
        return redirect(url_for("log_in"))

    def show_problem(error: Exception) -> Any:
        if not isinstance(error, HTTPException):
            return render_template("problem.html", problem=str(error)), 400
        return Response(error.description, error.code, mimetype="text/plain")

    for kind in (*FAULTS, OSError, HTTPException):
        app.register_error_handler(kind, show_problem)
    app.register_blueprint(pages)
    return app


@contextmanager
def serving_console(home: Home, port: int) -> Iterator[str]:
    """Gives the console's address."""
    logging.getLogger("waitress").setLevel(logging.ERROR)
    app, sockets = console_app(home), dict[int, Any]()
    try:
        server: Any = create_server(
            app, sockets, host=HOST, port=port, max_request_body_size=MAX_FORM_BYTES
        )
    except OSError as error:
        raise VeilfedError(
            f"Cannot listen on port {port}: {error.strerror}. Give another --port."
        ) from None
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        yield f"http://{HOST}:{server.effective_port}/"
    finally:
        # Its loop ends when its last socket has closed, which only its own thread may do.
        server.trigger.pull_trigger(lambda: close_all(sockets))
        thread.join(5)
        server.task_dispatcher.shutdown()
