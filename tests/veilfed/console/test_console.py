"""A privacy officer's work in a real browser, and what other pages cannot do."""

import http.client
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlencode, urlsplit

import pytest

import veilfed
from tests.support.network import eventually
from tests.support.standing import DATA, Standing, question
from veilfed.console import logins
from veilfed.console.app import serving_console
from veilfed.deployment.loopback import ANALYST, COORDINATOR
from veilfed.deployment.standing.membership import joined_roster, keep_offered

MARKUP = '<img src=x onerror="document.title=1"><b>Smoking</b> & {{ 7*7 }} ' + "long" * 40
OFFICER = "Dr Rossi"


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    with Standing(tmp_path_factory.mktemp("console"), budget=10) as parties:
        for site in "bcd":
            parties.allow(site, DATA, 8, 100)
        yield parties.serve()


@pytest.fixture
def enter(parties, browser):
    """Gives a narrow window in which the officer has logged in."""

    def log_in(party="a"):
        password = logins.new_login(parties.home(party), OFFICER)
        page = browser.new_page(viewport={"width": 360, "height": 700})
        page.set_default_timeout(120_000)
        page.goto(parties.enter_context(serving_console(parties.home(party), 0)))
        page.get_by_label("Name").fill(OFFICER.lower())
        page.get_by_label("Password").fill(password)
        press(page, "Log in")
        return page

    return log_in


def press(page, name, role="button"):
    with page.expect_navigation():
        page.get_by_role(role, name=name).first.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert not page.locator("main b, img[src=x], script").count()


def test_an_officer_approves_refuses_signs_a_rule_and_prints_the_report(parties, enter):
    first, second = (parties.submit(question(), purpose=text) for text in (MARKUP, "Curiosity"))
    parties.pending(first, "a"), parties.pending(second, "a")
    page = enter()
    with page.expect_navigation():
        page.locator(".card", has_text="Smoking").get_by_role("link").click()
    shown = page.inner_text("main")
    assert MARKUP in shown and "55 to 54" in shown and "What leaves a site" in shown
    press(page, "Approve")
    assert parties.ended(first).sites == ["a", "b", "c", "d"]
    press(page, "asked by ana", "link")
    page.get_by_label("Reason to refuse").fill("Outside the protocol")
    press(page, "Refuse")
    assert parties.ended(second).answers["a"].reason == "Outside the protocol"

    press(page, "Rules", "link")
    page.get_by_label("Epsilon a run").fill("20")
    page.get_by_label("Reason for the rule").fill(MARKUP)
    press(page, "Sign the rule")
    assert "below one run's 20" in page.get_by_role("alert").inner_text()
    page.get_by_label("Epsilon a run").fill("2")
    page.get_by_role("checkbox", name="Training").uncheck()
    press(page, "Sign the rule")
    assert "a" in parties.ended(parties.submit(question(2))).sites
    press(page, "Edit", "link")
    page.get_by_label("Epsilon in all").fill("3")
    page.get_by_label("Reason for the rule").fill("Less")
    press(page, "Sign the rule")
    (signed,) = parties.home("a").decisions().rules.values()
    assert (signed.who, signed.rule.total, signed.rule.kinds) == (
        OFFICER,
        3,
        ("study", "evaluation"),
    )
    assert "Used so far: epsilon 2" in page.inner_text("main")
    page.get_by_label("Reason to end it").fill("Over")
    press(page, "End the rule")

    parties.at_rest("a")
    press(page, "Budget", "link")
    assert "stands at 3.000 of 10" in page.inner_text("figcaption")
    press(page, "Runs", "link")
    press(page, f"Run {first.id}", "link")
    assert "Verified" in page.inner_text("#verdict") and "Smoking" in page.inner_text("main")
    press(page, "Back to the console", "link")
    press(page, "Site report", "link")
    report = page.inner_text("main")
    assert all(part in report for part in (MARKUP, OFFICER, "Outside the protocol", "Verified"))
    assert page.pdf().startswith(b"%PDF")


def test_an_officer_withdraws_and_accepts_a_roster(parties, enter):
    view = parties.submit(question(privacy={"noise": "shared"}))
    parties.pending(view)
    parties.waiting("a")[0].approve(OFFICER)
    parties.new_roster("abcd", [ANALYST])
    eventually(parties.home("a").roster_file("offered").exists)
    page = enter()
    page.get_by_label("Reason to withdraw").fill("Second thoughts")
    press(page, "Withdraw")
    assert "It costs nothing" in page.get_by_role("status").inner_text()
    press(page, "Accept the roster")
    eventually(lambda: parties.analyst.sites()["a"].roster == parties.analyst.roster.digest)
    page = enter(COORDINATOR)
    assert "Withdrawn: a" in page.inner_text("main") and "not accepted roster 2" in page.inner_text(
        "table"
    )
    press(page, "Cancel the run")
    assert parties.ended(view).state == "cancelled"
    parties.at_rest("a")
    headline = veilfed.audit_folder(parties.home("a").run(view.id).path).headline
    assert headline.endswith("before this site had released anything.")


def test_another_page_in_the_browser_can_do_nothing(parties, enter):
    view = parties.submit(question())
    parties.pending(view, "a")
    page, cookies = enter(), []
    # It is given even the secret path, which no other page could know.
    approve = f"{page.url}requests/{parties.waiting('a')[0].agreement.digest}/approve"
    content = f'<iframe src="{page.url}"></iframe><form method=post action="{approve}"><button>Go'

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            cookies.append(self.headers["Cookie"])
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(content.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        assert "Waiting for your decision" not in page.frames[1].content()
        with page.expect_navigation():
            page.get_by_role("button").click()
        assert "not sent from the console" in page.content()
        page.close()
        other.shutdown()
    assert cookies and not any(cookies) and len(parties.waiting("a")) == 1
    parties.analyst.cancel(view.id)


def test_a_roster_that_cannot_be_accepted_hides_nothing(parties, enter):
    home = parties.home("c")
    own = joined_roster(home, home.decisions())
    keep_offered(home, replace(own, number=99, sites={"a": own.sites["a"]}))
    page = enter("c")
    assert "no site named c" in page.get_by_role("alert").inner_text()
    assert "Waiting for your decision" in page.inner_text("main")


def test_only_a_login_opens_it(parties):
    home = parties.home("b")
    password = logins.new_login(home, OFFICER)

    def fetch(path, form=None, **headers):
        connection = http.client.HTTPConnection(host)
        if form:
            headers |= {
                "Origin": f"http://{host}",
                "Content-Type": "application/x-www-form-urlencoded",
            }
        connection.request("POST" if form else "GET", path, form and urlencode(form), headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    with serving_console(home, 0) as address:
        host = urlsplit(address).netloc
        assert (
            host.startswith("127.0.0.1:")
            and password not in (home.path / "console.json").read_text()
        )
        entered = fetch("/", {"name": OFFICER, "password": password})
        path, cookie = entered.headers["Location"], entered.headers["Set-Cookie"].partition(";")[0]
        assert fetch(path + "budget", Cookie=cookie).status == 200
        assert fetch(path + "budget", Cookie=cookie, Host="rebound.example").status == 400
        assert fetch(path + "budget").status == fetch("/in/x/budget", Cookie=cookie).status == 302
        assert fetch(path + "runs/..%2f..", Cookie=cookie).status == 404
        logins.remove_login(home, OFFICER)
        assert fetch(path + "budget", Cookie=cookie).status == 302
        password = logins.new_login(home, OFFICER)
        for _ in range(logins.FAILURES_A_MINUTE):
            assert "is wrong" in fetch("/", {"name": OFFICER, "password": "guess"}).text
        assert "Wait a minute" in fetch("/", {"name": OFFICER, "password": password}).text
