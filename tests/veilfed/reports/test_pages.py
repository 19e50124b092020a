"""The report and the statement, in a real browser."""

import pytest

from tests.support.audited import MARKUP, change_lines, plan_with_markup
from tests.support.federation import Federation, site_data, small_plan
from veilfed import budget, simulate, write_report, write_statement
from veilfed.agreement.agreement import plan_digest
from veilfed.text import rounded_up

# The width of A4 less the page's margins, in CSS pixels.
PRINTED_WIDTH = 672


@pytest.fixture(scope="module")
def show(browser):
    """Opens a file, and checks what holds for every page."""
    page, events = browser.new_context(offline=True).new_page(), []
    page.set_default_timeout(300_000)
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))

    def open_page(path):
        events.clear()
        page.emulate_media(media="print")
        page.set_viewport_size({"width": PRINTED_WIDTH, "height": 900})
        page.goto(path.as_uri())
        assert [event for event in events if not event.startswith("data:")] == [path.as_uri()]
        assert page.evaluate("[...document.images].every(i => i.naturalWidth > 0 && i.alt)")
        assert page.evaluate("document.documentElement.scrollWidth") <= PRINTED_WIDTH
        assert page.locator("script").count() == 0
        page.emulate_media(media="screen")
        return page

    return open_page


def rows(page, title):
    table = page.locator(".table", has=page.locator("h3", has_text=title)).first
    return [row.split("\t") for row in table.locator("tbody tr").all_inner_texts()]


def test_the_report_opens_with_its_verdict_and_shows_the_run(troubled, run, command, show):
    assert command("report", run.path)[0] == 0
    page = show(run.path / "report.html")
    assert page.locator("section").first.inner_text().startswith("Verified.")
    assert page.locator("h2").all_inner_texts() == [
        "Epsilon per round",
        "Accuracy per round",
        "Participation and weights",
        "What left the sites",
        "Assumptions",
        "What this epsilon means",
        "What was checked",
        "Words used here",
    ]
    assert page.locator("figure").count() == 3
    spent = [rounded_up(troubled.spends(site)[-1]["epsilon"]) for site in troubled.sites]
    assert rows(page, "Epsilon after each round")[-1] == ["4", *spent]
    assert rows(page, "Everything that left")[0][1].startswith("masked vector (5), accuracy (3)")
    assert "The attempt failed" in rows(page, "Dropouts")[-1][2]
    _, _, found = rows(page, "The best that any")[1]
    _, _, right = rows(page, "The best that any")[-1]
    assert 1 < float(found[:-1]) < 10 and 55 < float(right[:-1]) < 65
    assert f"right at most {right} of" in page.inner_text("#meaning")
    guarantee = max((row[2] for row in rows(page, "Sites")), key=float)
    assert f"epsilon {guarantee} of" in page.inner_text(".verdict")
    assert page.inner_text(".figures").startswith(f"Epsilon, if deployed\n{guarantee}")
    assert rows(page, "Everything that left")[0][2] == "veilfed's tuned path"
    page.get_by_text("Each release of s3").click()
    assert page.locator("details[open] tbody tr").first.inner_text().split("\t")[8] == "dropped"
    assert page.pdf(format="A4").startswith(b"%PDF")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_failed_audit_still_gets_its_page_with_the_fault_on_top(run, command, show):
    change_lines(run.ledger("s1"), lambda lines: lines[:4] + lines[5:])
    run.ledger("s2").unlink()
    assert command("report", run.path)[0] == 1
    page = show(run.path / "report.html")
    verdict = page.locator(".verdict.failed").inner_text()
    assert "Audit failed with 2 problems" in verdict and "s1.jsonl, line 5" in verdict
    _, cut, deleted, _ = rows(page, "Sites")
    assert cut[1].endswith("+") and set(deleted[1:-1]) == {"?"}
    assert rows(page, "Epsilon after each round")[-1][2:4] == ["?", "?"]
    assert rows(page, "Why each site")[2][-1].startswith("Unknown")
    assert rows(page, "Everything that left")[2][1] == "unknown"
    assert "unknown" in page.locator(".figures").inner_text()


def test_the_report_says_why_a_site_with_wrong_labels_counts_less(tmp_path, show):
    data = site_data([1000] * 4)
    data["s0"] = data["s0"][0], 1 - data["s0"][1]
    federation = Federation(tmp_path, small_plan(rounds=12, privacy__epsilon=8), data)
    federation.run()
    assert write_report(federation.folder.path).ok
    wrong, *others = rows(show(federation.folder.path / "report.html"), "Why each site")
    assert wrong[-1].startswith("Weight lowered") and ", mostly as " in wrong[-1]
    assert all(float(wrong[-2][:-1]) < float(other[-2][:-1]) for other in others)
    caption = show(federation.folder.path / "report.html").locator("#accuracy").inner_text()
    assert "with 95% intervals" in caption


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        ({"privacy__enabled": False}, "no limit\nThe plan allows"),
        ({"privacy__noise": "shared"}, "the fallback epsilon is"),
        ({"aggregation__protection": "masks+he"}, "masked, encrypted vector"),
        ({"task": {"kind": "regression", "range": [0, 1]}}, "Test squared error"),
    ],
)
def test_each_mode_has_its_page_and_long_names_fit_the_paper(tmp_path, show, overrides, phrase):
    data = {name * 30: records for name, records in site_data().items()}
    federation = Federation(tmp_path, small_plan(rounds=2, **overrides), data)
    federation.run()
    assert write_report(federation.folder.path).ok
    assert phrase in show(federation.folder.path / "report.html").inner_text("body")


def test_a_sites_own_report_shows_its_lifetime_budget(deployment, show):
    folder = deployment.run("north").path
    write_report(folder)
    page = show(folder / "report.html")
    assert rows(page, "Lifetime account")[2] == ["Left", "7", "9e-05"]
    assert rows(page, "Everything that left")[0][-1] == MARKUP


def test_the_statement_and_the_report_name_one_plan_and_keep_markup_as_text(tmp_path, show):
    plan = plan_with_markup(tmp_path)
    forecast = budget(plan, seed=1)
    write_statement(forecast, tmp_path / "statement.html", f"why{MARKUP}")
    simulate(plan, tmp_path / "run", seed=1)
    write_report(tmp_path / "run")
    for path, times in ((tmp_path / "run" / "report.html", 3), (tmp_path / "statement.html", 4)):
        text = show(path).inner_text("body")
        assert text.count(MARKUP) == times and plan_digest(forecast.agreement) in text
    for required in ("Purpose", "Unit of privacy", "Who is trusted", "unprotected", "Signature"):
        assert required in text


def test_a_statement_made_with_the_roster_approves_that_run_alone(tmp_path, show):
    forecast = budget(plan_with_markup(tmp_path), seed=1)
    forecast.final = True
    write_statement(forecast, tmp_path / "statement.html", "A study")
    page = show(tmp_path / "statement.html")
    assert forecast.agreement.digest in page.inner_text("#signature")
    assert "Masks" in page.inner_text("#terms")
