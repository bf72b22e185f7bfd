"""The pages in Chromium. Every test also fails on a request, a dialog or a console message."""

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

import closecall
from tests.report import elsewhere, kinds
from tests.report.browser import CHROMIUM, launch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed"),
]
PHONE = {"width": 360, "height": 700}
MODEL = ["Along the model", "Where in", "Source", "Modules", "All tensors"]
SECTIONS = {
    "identical": ["Modules", "All tensors"],
    "overflow": ["Along the model", "Where in", "Source", "All tensors"],
    "damaged": ["Along the model", "Where in", "Modules", "All tensors"],
    "unlike": [],
    "inconclusive": ["All tensors"],
    "audit": ["Along the model", "Places", *MODEL[1:]],
    "state": ["Across the tensors", "Tensors", "Where in", "Modules", "All tensors"],
    "runs": ["Across the tensors", "Results that vary", *MODEL[2:]],
    "many": ["Sides", "Ops", "Along the model", "Where in", "All tensors"],
    "training": ["Drift of the weights", "Drift of the loss", MODEL[0], "Left to", *MODEL[1:]],
    "late_fault": ["Along the model in step 12", "Drift", "Drift", "Left to", *MODEL[1:]],
    "stages": ["Stages", "Along the model after stage retune", *MODEL[1:]],
    "sweep": ["The grid", "Cells"],
}


@pytest.fixture(scope="module")
def browser():
    # As patient as Playwright's actions are, for a busy machine.
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def visit(browser, tmp_path):
    complaints, contexts = [], []

    def visit(shown, **options):
        path = tmp_path / f"{len(contexts)}.html"
        path.write_text(shown) if isinstance(shown, str) else shown.save(path)
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("request", lambda sent: sent.url == path.as_uri() or complaints.append(sent.url))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.goto(path.as_uri())
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not complaints


def column(page, index):
    return page.locator(f".listing td:nth-child({index})").all_text_contents()


def fits_a_phone(page):
    page.set_viewport_size(PHONE)
    return page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


@pytest.mark.parametrize("name", kinds.KINDS)
def test_every_kind_leads_with_its_verdict_and_fits_a_phone(visit, name):
    report = kinds.KINDS[name]()
    page = visit(report)
    assert page.locator("main > :first-child .verdict").text_content() == report.verdict
    titles, expected = page.locator("h2").all_text_contents(), SECTIONS.get(name, MODEL)
    assert len(titles) == len(expected) + 1, titles
    assert all(map(str.startswith, titles, [*expected, "Environment"])), titles
    assert fits_a_phone(page)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("make", "place"),
    [
        (elsewhere.compiled, "gate"),
        (elsewhere.onnx, "onnx.Clip"),
        (elsewhere.jax, "jax.integer_pow"),
        (elsewhere.recordings, "blocks.1.norm"),
        (elsewhere.distributed, "3, hardtanh"),
    ],
)
def test_other_kinds_of_side_are_drawn_too(visit, tmp_path, make, place):
    report = make(tmp_path)
    page = visit(report)
    assert not report._finding.pictures.failures
    assert place in page.locator(".marker .wide").text_content()
    assert page.locator(".observed circle").count() > 2
    replayed = make in (elsewhere.compiled, elsewhere.onnx, elsewhere.jax)
    assert page.locator(".warning").count() == replayed
    assert fits_a_phone(page)


def test_both_sources_stand_side_by_side(visit):
    def capped(scores):
        scores = scores / 30
        return (scores.tanh() * 30).softmax(-1)

    def uncapped(scores):
        return scores.softmax(-1)

    page = visit(closecall.compare(capped, uncapped, torch.randn(4, 9)))
    reference, candidate = page.locator(".sides > div").all()
    assert len(reference.locator("mark").all()) == 2
    assert "scores.softmax(-1)" in candidate.locator("mark").text_content()
    left, right = reference.bounding_box(), candidate.bounding_box()
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] <= right["x"]
    assert fits_a_phone(page)


def test_the_exact_difference_jumps_at_the_marker(visit):
    page = visit(kinds.different())
    marker = page.locator(".marker line").bounding_box()["x"]
    boxes = "dots => dots.map((dot) => dot.getBoundingClientRect().toJSON())"
    dots = page.locator(".exact circle").evaluate_all(boxes)
    at = min(range(len(dots)), key=lambda i: abs(dots[i]["x"] + dots[i]["width"] / 2 - marker))
    assert min(dot["y"] for dot in dots[:at]) > dots[at]["y"] + 100
    assert "self.act(" in page.locator("mark").text_content()


def test_ten_thousand_tensors_are_sorted_and_filtered(visit):
    page = visit(kinds.crowd(10_000))
    listing = page.locator(".listing")
    status = listing.locator("[role=status]")

    def press(name):
        listing.get_by_role("button", name=name, exact=True).click()

    expect(status).to_have_text("Showing 50 of 10,000")
    press("observed")
    assert column(page, 1)[:2] == ["layers.4850.weight", "layers.4350.weight"]
    press("observed")
    assert column(page, 6)[:2] == ["1.0e-10", "2.0e-10"]
    press("exact")
    assert set(column(page, 7)) == {"1.0e-16"}
    press("tensor")
    assert column(page, 1)[18:21] == ["layers.9.bias", "layers.9.weight", "layers.10.bias"]
    press("Show more")
    assert len(column(page, 1)) == 200
    listing.get_by_label("Verdict").select_option("different")
    expect(status).to_have_text("Showing 10 of 10")
    listing.get_by_label("Filter tensors").fill("WEIGHT s.4")
    assert column(page, 1) == ["layers.4350.weight", "layers.4850.weight"]
    assert page.locator(".tree .blamed").is_visible()
    assert page.locator(".tree [open] > .row").count() < 200


def test_the_keyboard_reaches_everything(visit):
    page = visit(kinds.different())
    page.keyboard.press("Tab")
    page.keyboard.press("End")
    last = page.locator(".reading").text_content()
    page.keyboard.press("Home")
    assert "(backward): observed" in last
    expect(page.locator(".reading")).to_contain_text("args[0] (forward): observed 0, exact 0")

    culprit, block = page.locator(".tree .blamed"), page.locator(".tree summary").nth(2)
    expect(culprit).to_be_visible()
    block.press("Enter")
    expect(culprit).to_be_hidden()
    page.get_by_role("button", name="Unfold all").press("Enter")
    assert page.locator(".tree .row:visible").count() == page.locator(".tree .row").count()
    page.get_by_role("button", name="Fold all", exact=True).press("Enter")
    expect(block).to_be_hidden()
    page.get_by_role("button", name="exact").press("Enter")
    sizes = list(map(float, column(page, 7)))
    assert sizes == sorted(sizes, reverse=True)


def test_without_scripts_all_can_be_read(visit):
    page = visit(kinds.crowd(120), java_script_enabled=False)
    assert page.locator(".controls:visible").count() == 0
    assert page.locator(".readings title").count() == 120
    assert page.locator(".listing tbody tr:visible").count() == 50
    page.get_by_text("The other 70").click()
    assert page.locator(".listing tbody tr:visible").count() == 120


def test_a_module_named_script_stays_text(visit):
    page = visit(kinds.hostile())
    assert page.locator(".tree .blamed .name").text_content() == "<script> culprit"
    assert kinds.HOSTILE.replace("\u202e", "\\u202e") in page.locator("header").text_content()
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)


def test_the_policy_runs_no_other_script(browser, tmp_path):
    kinds.unlike().save(path := tmp_path / "report.html")
    path.write_text(path.read_text().replace("</main>", "</main><script>ran = true</script>"))
    page = browser.new_page(offline=True)
    page.goto(path.as_uri())
    assert page.evaluate("typeof ran") == "undefined"


def test_a_sweep_has_a_mark_for_each_cell(visit):
    page = visit(kinds.sweep())
    rows = page.locator(".grid tbody tr")
    assert ["".join(row.locator("td").all_text_contents()) for row in rows.all()] == [
        "======",
        "E~~DDD",
    ]
    page.get_by_label("Verdict").select_option("raised")
    assert column(page, 1) == ["size=2, mode='fast'"]


def test_dark_follows_the_system(visit):
    pages = (visit(kinds.unlike(), color_scheme=scheme) for scheme in ("light", "dark"))
    red = "getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"
    light, dark = (int(page.evaluate(red)) for page in pages)
    assert dark < 50 < 200 < light


def test_in_a_notebook_reports_keep_to_themselves(visit):
    page = visit('<!doctype html><style>h1 { display: none }</style><p class="card">Host</p>')
    look = """() => [
        Object.keys(window).filter(isNaN),
        [document.body, document.querySelector("p")]
            .map((element) => getComputedStyle(element))
            .map((style) => [style.font, style.padding, style.background]),
    ]"""
    before = page.evaluate(look)
    for report in (kinds.hostile(), kinds.different(), kinds.sweep()):
        page.evaluate(
            "html => document.body.insertAdjacentHTML('beforeend', html)", report._repr_html_()
        )
    first, second, third = (page.frame_locator("iframe").nth(index) for index in range(3))
    first.get_by_label("Filter tensors").fill("nothing")
    expect(first.locator(".listing [role=status]")).to_have_text("Showing 0 of 0")
    expect(second.locator(".listing [role=status]")).to_have_text("Showing 25 of 25")
    expect(third.locator("h1")).to_be_visible()
    page.wait_for_function(
        "[...document.querySelectorAll('iframe')].every(frame =>"
        " Math.abs(frame.contentDocument.body.offsetHeight - frame.offsetHeight) <= 1)"
    )
    assert page.evaluate(look) == before
    assert page.locator("pre").first.text_content() == str(kinds.hostile()) + "\n"
