"""report.html and history.html, in a real browser."""

import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest
from support.made_results import made_result
from support.projects import wait_until
from support.shared_runs import once

from nox_tiers.results.folders import read_folder
from nox_tiers.results.history.trend_format import Cost, Flaky, Point, TierTrend, Trends
from nox_tiers.results.joining import carried, merge
from nox_tiers.results.page.document import report_html
from nox_tiers.results.page.history import history_html
from nox_tiers.results.result import (
    FORMAT,
    Comparison,
    EarlierAttempt,
    Fault,
    Result,
    Selected,
    Slower,
    Swap,
)
from nox_tiers.results.verdict import judge_events

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
HOSTILE = '</script><!--<script><img src=x onerror=alert(1)>"$data&amp;\x00\udc80\u202e é'
SPELLED = HOSTILE.replace("\x00\udc80\u202e", r"\x00\udc80\u202e")
CUT_OFF = """[...document.querySelectorAll("html, body *")].filter((each) =>
    each.clientWidth ? each.scrollWidth > each.clientWidth + 1
                     : each.matches("td") && each.textContent.trim()
).map((each) => each.outerHTML.slice(0, 80))"""
ON_TOP = """(each) => {
    const { x, y, width, height } = each.getBoundingClientRect();
    return document.elementFromPoint(x + width / 2, y + height / 2) === each;
}"""
RECORD_PAINTED_TEXT = """
    window.painted = [];
    const { fillText } = CanvasRenderingContext2D.prototype;
    CanvasRenderingContext2D.prototype.fillText = function (text, ...place) {
        painted.push(text);
        fillText.call(this, text, ...place);
    };
"""
DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 375, "height": 800}


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_OFFLINE)


@pytest.fixture(scope="module")
def shared_tab(browser):
    """Starting a tab costs more than most tests do, so those that need no options share one."""
    return browser.new_page(offline=True)


@pytest.fixture
def show(browser, shared_tab, tmp_path):
    """Open a result, or a page. Script errors, dialogs and other requests fail the test."""
    file, troubles = tmp_path / "report.html", []

    def on_trouble(trouble):
        troubles.append(trouble)

    def on_request(request):
        if request.url != file.as_uri():
            troubles.append(request)

    listeners = dict.fromkeys(("pageerror", "console", "dialog"), on_trouble)
    listeners["request"] = on_request

    def open_page(result, viewport=DESKTOP, **options):
        file.write_text(result if isinstance(result, str) else report_html(result), "utf-8")
        page = browser.new_page(offline=True, **options) if options else shared_tab
        page.set_viewport_size(viewport)
        for event, listener in listeners.items():
            page.on(event, listener)
            cleanup.callback(page.remove_listener, event, listener)
        if options:
            cleanup.callback(page.close)
        page.goto(file.as_uri())
        return page

    with ExitStack() as cleanup:
        yield open_page
    assert not troubles


def middle_of(page, condition):
    """Return the point of the first piece of the timeline that meets the condition."""
    page.locator("#runs canvas").scroll_into_view_if_needed()
    return page.evaluate(
        f"""async () => {{
            await new Promise(requestAnimationFrame);
            const [chart] = timeline.charts, wanted = (piece) => {condition};
            const box = chart.boxes.find((each) => each.track.pieces.some(wanted));
            const [x, y, width, height] = chart.rectangle(box, box.track.pieces.find(wanted));
            const {{ left, top }} = chart.canvas.getBoundingClientRect();
            return [left + x + width / 2, top + y + height / 2];
        }}"""
    )


def names(page):
    return page.locator("#rows .opener").all_text_contents()


def run_for_real(project):
    project.declare('l2 = Tier("l2", reruns=1)')
    source = "".join(f"    x = 'line {number} of a long test'\n" for number in range(300))
    project.write(
        "tests/test_a.py",
        "import os, time\n"
        "def test_bad(): assert 6 * 7 == 41\n"
        "def test_dies_once():\n"
        # It takes a while to die, so that its attempt is wide enough to be clicked on.
        "    if not os.path.exists('died'): os.mkdir('died'); time.sleep(1); os._exit(1)\n"
        f"def test_long():\n{source}"
        "    print('noise\\n' * 20_000)\n"
        "    raise ValueError('the ' + 'cause')\n",
    )
    return project.run()


@pytest.fixture
def real_run(tmp_path_factory):
    return once(tmp_path_factory, "page", run_for_real)[0]


def test_a_real_run_shows_its_failure_and_how_to_run_it_again(real_run, show):
    result = read_folder(real_run.out)
    page = show(result)
    assert page.inner_text("h1") == "l2 failed"
    assert "assert (6 * 7) == 41" in page.inner_text("#failures pre")
    assert "nox -s l2 -- tests/test_a.py::test_bad" in page.inner_text("#failures .command")
    assert "collection" in page.inner_text("#path")
    page.locator("#runs canvas").press("f")
    assert "test_bad" in page.inner_text("#readout")

    unscripted = show(result, java_script_enabled=False).inner_text("main")
    assert "assert (6 * 7) == 41" in unscripted
    assert "The table needs scripts" in unscripted


def test_a_real_earlier_attempt_is_drawn_and_a_long_failure_keeps_its_error(real_run, show):
    assert "E       ValueError: the cause" in real_run.output
    page = show(read_folder(real_run.out))
    assert "E       ValueError: the cause" in page.inner_text(".failure.long pre")
    assert "ValueError: the cause" in page.inner_text(".failure.long summary")
    assert "earlier attempt of test_dies_once: crashed" in page.inner_text("#path")
    page.mouse.click(*middle_of(page, "piece.kind === 'attempt'"))
    assert page.inner_text("#readout").startswith("earlier attempt tests/test_a.py::test_dies_once")
    page.click("#readout a")
    assert "earlier attempt: crashed" in page.inner_text("#rows .detail")


def test_the_critical_path_keeps_a_hang_that_the_next_attempt_overlaps(show):
    plain = made_result(1)
    [run] = plain.runs
    collect, start, tests = run.spans
    again = {"worker": "gw1", "devices": ("1",)}
    spans = (
        *(collect, start, replace(tests, end=42.2)),
        *(replace(start, start=42, end=43, **again), replace(tests, start=43, end=45, **again)),
    )
    page = show(replace(plain, runs=(replace(run, spans=spans),)))
    assert page.inner_text("#path p").endswith(": 42s running, 2s start-up, 1s collection.")


def test_a_merged_page_names_shards_owners_and_changes(show):
    merged = merge([made_result(2, shard=shard, shards=2, failing={1}) for shard in range(2)])
    rows = tuple(replace(row, owners=("@gpu", "@ann")) for row in merged.tests)
    changes = Comparison("main", mended=("a",), slower=(Slower("b", 1, 5),), seconds_added=4)
    page = show(replace(merged, tests=rows, comparison=changes))
    shards = ["1st of 2 shards (--shard-id 0)", "2nd of 2 shards (--shard-id 1)"]
    assert page.locator(".run b").all_inner_texts() == [f"engine on h100, {s}" for s in shards]
    for at, shard in enumerate(shards):
        log = f"logs/gw1.log of engine on h100, {shard}"
        assert log in page.locator(".failure").nth(at).inner_text()
        page.locator(".opener").nth(at).click()
        assert log in page.locator(".detail").nth(at).inner_text()
    assert page.inner_text(".failure summary .owners") == "owners: @gpu @ann"
    assert page.inner_text("#comparison p") == "Against main, the tests take 4s more."
    assert page.locator("#comparison li").all_inner_texts() == ["a", "b: 1s -> 5s"]


def test_a_bar_leads_to_its_row_and_back_returns(show):
    page = show(made_result(300))
    x, y = middle_of(page, "piece.row === 250")
    page.mouse.click(x, y)
    page.mouse.move(x - 200, y)  # The pointer crosses other bars on its way to the link.
    assert "test_case[" in page.inner_text("#tooltip")
    assert "test_case[250]" not in page.inner_text("#tooltip")
    assert "test_case[250]" in page.inner_text("#readout")
    place = page.evaluate("scrollY")
    for go in (lambda: page.click("#readout a"), lambda: page.keyboard.press("Enter")):
        go()
        assert page.inner_text(".opener:focus").endswith("test_case[250]")
        assert page.evaluate("scrollY") > place
        page.go_back()
        page.wait_for_selector("#runs canvas:focus")
        assert page.evaluate("scrollY") == place
    page.go_forward()
    page.reload()
    assert page.inner_text(".opener[aria-expanded=true]").endswith("test_case[250]")


def test_the_zoom_buttons_keep_the_selection_in_sight(show):
    page = show(made_result(300))
    x, y = middle_of(page, "piece.row === 280")
    page.mouse.click(x, y)
    page.mouse.move(x - 400, y)
    for _ in range(4):
        page.click("#zoom-in")
    view = page.evaluate("timeline.view")
    assert 36 < view["from"] <= 37 < 38 <= view["to"] < 39


def test_at_any_width_nothing_is_cut_off_and_headings_stay_in_sight(show):
    plain = merge([made_result(45, shard=shard, shards=2, failing={3}) for shard in range(2)])
    long, hung = "a_long_name" * 12, EarlierAttempt("timed_out", 2, 1, "gw0")
    rows = [replace(r, id=r.id + long, suite=long, message=r.message * 40) for r in plain.tests]
    page = show(
        replace(
            plain,
            tests=tuple(
                replace(row, owners=(long,), earlier=(hung,), fixture_seconds=0.5) for row in rows
            ),
            suites=(replace(plain.suites[0], name=long, hardware=long),),
            faults=(Fault(long),),
            notes=(long,),
            swaps=(Swap(long, long, "passed", "failed", 1.0, 2.0),),
            comparison=Comparison(long, new=(long,)),
        )
    )
    page.locator(".opener").first.click()
    for width in (320, 375, 800, 961, 1280):
        page.set_viewport_size({"width": width, "height": 600})
        assert page.evaluate(CUT_OFF) == [], width
        page.locator(".opener").last.scroll_into_view_if_needed()
        assert page.eval_on_selector_all("#tests th button", "all => all.every(" + ON_TOP + ")")


def test_search_filters_and_sorting(show):
    page = show(made_result(300, failing={7, 250}))
    assert [name.split("::")[1] for name in names(page)[:2]] == ["test_case[7]", "test_case[250]"]
    page.fill("#search", "CASE[25 test_0_1_")
    assert len(names(page)) == 2  # 25 and 257
    page.fill("#search", "out of memory")
    assert len(names(page)) == 2
    page.select_option("#only-outcome", label="passed")
    assert page.inner_text("#shown") == "No test matches"
    page.click("[data-outcome=passed]")
    assert page.inner_text("#shown").endswith("of 298")
    page.click("[data-sort=start] button", click_count=2)
    assert names(page)[0].endswith("[296]")


def test_the_keyboard_alone_leads_from_the_timeline_to_a_failure(show):
    page = show(made_result(40, failing={21}))

    def after(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.text_content("#readout")

    assert any("collection" in after("Tab") for _ in range(30))
    assert "gw0" in after("ArrowDown")
    assert "test_case[0]" in after("ArrowRight")
    assert "GPU 0 · engine · gw1 · claims 20GiB" in after("ArrowDown")
    assert "GPU 1 · engine · gw2" in after("+", "+", "ArrowDown")
    assert "test_case[21]" in after("f")
    after("Enter")
    assert page.inner_text(".opener:focus").endswith("test_case[21]")
    assert "out of memory in case 21" in page.inner_text("#rows .detail")
    after("/", "[", "3", "9")
    assert len(names(page)) == 1


def test_hostile_text_stays_text(show):
    plain = made_result(1, failing={0})
    [run], [row], text = plain.runs, plain.tests, HOSTILE
    owner = {"suite": text, "hardware": text, "worker": text, "devices": (text,)}
    run = replace(
        run,
        info=replace(run.info, machine=text, jobs=(replace(run.info.jobs[0], suite=text),)),
        spans=tuple(replace(span, label=text, **owner) for span in run.spans),
    )
    result = replace(
        plain,
        reason=text,
        tests=(replace(row, id=text, message=text, models=(text,), owners=(text,), **owner),),
        suites=(replace(plain.suites[0], name=text, hardware=text),),
        faults=(Fault(text),),
        notes=(text,),
        held=(text,),
        swaps=(Swap(text, text, None, "passed", None, 1.0),),
        runs=(run, run),
        comparison=Comparison(text, new=(text,)),
    )
    page = show(result)
    page.locator("#runs canvas").first.press("f")
    assert SPELLED in page.text_content("#readout")
    page.keyboard.press("Enter")
    for place in (".reason", ".fault p", "#failures pre", "#swaps code", ".opener", ".detail pre"):
        assert page.text_content(place) == SPELLED
    for place in (".owners", "#comparison p", "#comparison code"):
        assert SPELLED in page.text_content(place)
    assert page.locator("img").count() == 0
    assert page.locator("script").count() == 2


def test_a_merged_build_of_20_000_tests_stays_small(show):
    shards = [made_result(5000, shard=shard, shards=4, failing={4999}) for shard in range(4)]
    page = show(merge(shards), viewport={"width": 400, "height": 800}, color_scheme="dark")
    assert page.locator("#runs canvas").count() == 4
    assert page.inner_text("#shown").endswith("100 of 20,000")
    assert page.locator("*").count() < 3000
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    page.fill("#search", "[4321]")
    assert len(names(page)) == 4
    page.locator("#runs canvas").last.press("f")
    assert "test_3_7_12.py::test_case[4999]" in page.inner_text("#readout")


def test_a_result_with_nothing_in_it(show):
    page = show(Result(FORMAT, "error", (), (), reason="nothing was selected"))
    assert "nothing was selected" in page.inner_text("header")


def test_back_returns_to_the_timeline_from_a_second_row(show):
    page = show(made_result(300))
    for row in (250, 100, 100):
        page.mouse.click(*middle_of(page, f"piece.row === {row}"))
        page.hover("#readout a")
        place = page.evaluate("scrollY")
        page.click("#readout a")
        page.wait_for_selector(f".opener:focus:has-text('test_case[{row}]')")
    page.go_back()
    page.wait_for_selector("#runs canvas:focus")
    assert page.evaluate("scrollY") == place


def test_a_link_to_the_section_that_a_bar_was_opened_from_leads_to_that_section(show):
    page = show(made_result(300, failing={7}))
    page.click("[data-outcome=failed]")
    page.mouse.dblclick(*middle_of(page, "piece.row === 250"))
    page.wait_for_selector(".opener:focus")
    page.click("nav a[href='#tests']")
    page.evaluate("() => new Promise((done) => setTimeout(requestAnimationFrame, 0, done))")
    assert page.locator("#search").evaluate(ON_TOP)


def test_back_returns_to_the_timeline_after_forward_too(show):
    page = show(made_result(300))
    page.mouse.click(*middle_of(page, "piece.row === 250"))
    place = page.evaluate("scrollY")
    for go in (lambda: page.keyboard.press("Enter"), page.go_forward):
        go()
        page.wait_for_selector(".opener:focus")
        page.go_back()
        page.wait_for_selector("#runs canvas:focus")
        assert page.evaluate("scrollY") == place


def test_the_next_failure_may_be_in_another_shard_even_a_folded_one(show):
    failing = {1: {3}, 7: {0, 9}}
    shards = [made_result(16, shard=n, shards=8, failing=failing.get(n, ())) for n in range(8)]
    page = show(merge(shards))
    page.locator("#runs canvas").first.focus()
    for test in ("1_3_0.py", "7_0_0.py", "7_1_0.py", "1_3_0.py"):
        page.keyboard.press("f")
        assert f"failed tests/test_{test}" in page.text_content("#readout")
        assert page.locator("#runs canvas:focus").is_visible()


def test_on_a_phone_all_of_a_failures_marker_selects_it(show):
    page = show(made_result(1600, failing={803}), viewport=PHONE, has_touch=True)
    x, y = middle_of(page, "piece.kind === 'bad'")
    for offset in (-4.5, -2, 2, 4.5):
        page.touchscreen.tap(x + 60, y)
        assert "test_case[803]" not in page.inner_text("#readout")
        page.touchscreen.tap(x + offset, y)
        assert "test_case[803]" in page.inner_text("#readout")


def test_a_failure_at_either_end_of_a_run_has_its_whole_marker(show):
    page = show(made_result(1600, failing={0, 1599}), viewport=PHONE)
    for row, inwards in ((0, 7), (1599, -8)):
        x, y = middle_of(page, f"piece.row === {row}")
        page.mouse.click(x + inwards, y)
        assert f"test_case[{row}]" in page.inner_text("#readout")


def test_a_bar_at_the_bottom_of_the_window_can_be_clicked_and_stays_in_sight(show):
    page = show(made_result(300), viewport={"width": 1280, "height": 330})
    page.mouse.click(*middle_of(page, "piece.row === 8"))
    x, y = middle_of(page, "piece.row === 106")
    page.evaluate(f"scrollBy(0, {y - 320})")
    page.mouse.click(x, 320)
    assert "test_case[106]" in page.inner_text("#readout")
    readout = page.locator("#readout").bounding_box()
    assert 0 < readout["y"] < readout["y"] + readout["height"] < 320
    page.mouse.dblclick(x, 320)
    page.wait_for_selector(".opener:focus:has-text('test_case[106]')")


def test_one_shards_rows_are_found_by_a_column_a_menu_and_a_search(show):
    page = show(merge([made_result(2, shard=shard, shards=12) for shard in range(12)]))
    second = "2nd of 12 shards (--shard-id 1)"
    wanted = [row.id for row in made_result(2, shard=1).tests]
    page.select_option("#only-shard", label=second)
    assert names(page) == wanted
    assert page.locator("#rows [data-label=Shard]").all_text_contents() == [second] * 2
    page.select_option("#only-shard", label="All shards")
    page.fill("#search", "--shard-id 1")
    assert names(page) == wanted


def test_shards_are_listed_and_sorted_by_their_numbers_whichever_began_first(show):
    merged = merge([made_result(1, shard=shard, shards=12) for shard in range(12)])
    page = show(replace(merged, tests=merged.tests[::-1]))
    page.click("[data-sort=shard] button")
    in_menu = page.locator("#only-shard option").all_text_contents()[1:]
    assert [int(name.split()[-1].rstrip(")")) for name in in_menu] == list(range(12))
    assert page.locator("#rows [data-label=Shard]").all_text_contents() == in_menu


def test_a_shards_rows_include_those_that_it_carried_forward_or_never_ran(show):
    second = made_result(2, shard=1, shards=2)
    [run], (passed, unrun) = second.runs, second.tests
    selected = Selected(*passed.part_key, ids=(passed.id, unrun.id))
    resumed_and_killed = judge_events([run.info, carried(replace(passed, run="old")), selected])
    page = show(merge([made_result(2, shards=2), resumed_and_killed]))
    page.fill("#search", "--shard-id 1")
    assert names(page) == [unrun.id, passed.id]


def test_a_hung_first_attempt_is_named_sorted_and_found(show):
    page = show(with_a_hung_attempt())
    page.evaluate(f"() => {{ {RECORD_PAINTED_TEXT}; timeline.redraw(); }}")
    middle_of(page, "piece.kind === 'attempt'")
    wait_until(lambda: "test_case[3] (timed_out)" in page.evaluate("painted"))
    page.click("[data-sort=took] button")
    assert names(page)[0].endswith("test_case[3]")
    assert page.locator("#rows [data-label=Took]").first.text_content() == "40s"
    page.fill("#search", "timed_out")
    assert [name.split("::")[1] for name in names(page)] == ["test_case[3]"]


def with_a_hung_attempt():
    plain = made_result(8)
    [run], rows = plain.runs, list(plain.tests)
    hung = EarlierAttempt("timed_out", 2, 40, "gw8", ("0",), rows[3].memory)
    rows[3] = replace(rows[3], outcome="flaky", attempts=2, seconds=0.008, earlier=(hung,))
    span = replace(run.spans[-1], start=2, end=42, worker="gw8", devices=("0",))
    run = replace(run, seconds=42, spans=(*run.spans, span))
    return replace(plain, tests=tuple(rows), runs=(run,))


def test_the_history_page_shows_small_figures_and_their_units(show):
    cost = Cost("engine", machine_hours=0.0012, device_hours=0.0048, money=0.015)
    flaky = [Flaky(f"a.py::{minutes}", 1, minutes, (), (), "") for minutes in (0.04, 0.0001)]
    page = show(history_html(Trends(1, 1e9, (), tuple(flaky), (cost,), (cost,))))
    assert "cost 2.4s of machine time" in page.inner_text("#flaky")
    assert "cost less than a second of machine time" in page.inner_text("#flaky")
    assert page.locator("#suites td.number").all_inner_texts() == ["0.0012", "0.0048", "0.015"]
    assert "in the currency of Hardware(cost=)" in page.inner_text("#suites")


def test_a_charts_labels_do_not_cover_each_other_and_no_budget_is_not_called_kept(show):
    def trend(name, budget, *times):
        return TierTrend(name, tuple(Point(1e9, "", seconds, budget) for seconds in times), ())

    tiers = (trend("far_over", 10, 5, 9000), trend("near", 100, 104), trend("free", None, 3))
    page = show(history_html(Trends(3, 1e9, tiers, (), (), ())))
    labels = [page.locator(f"#tier-{n} text").all_text_contents()[:-2] for n in range(3)]
    assert labels == [["2h30m", "budget 10s"], ["0", "budget 1m40s"], ["0", "3s"]]
    assert "budget" not in page.inner_text("#tier-2")
