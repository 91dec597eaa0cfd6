"""The report in Chromium."""

import ast
import itertools
import json
import math
import os
import random
from pathlib import Path

KINDS = {"best", "curves", "heatmap", "importance", "parallel", "parameter", "timeline"}


def read_column(page, number):
    return page.locator(f"#trials tbody td:nth-child({number})").all_inner_texts()


def draw_plots(page):
    """Scroll through every plot, and return their kinds."""
    for plot in page.locator(".plot").all():
        plot.scroll_into_view_if_needed()
        page.wait_for_function("plot => 'drawn' in plot.dataset", arg=plot.element_handle())
    return set(page.locator(".plot").evaluate_all("plots => plots.map(plot => plot.dataset.kind)"))


def store_grid(store_experiment):
    configs = [dict(zip("abc", row, strict=True)) for row in itertools.product([2, 10, 100], range(5), "xy")]
    configs[0]["exact"] = 0.1234567890123456
    scores = [[50.0, {"loss": 1.0 * c["a"] + c["b"], **{f"m{n}": n for n in range(6)}}] for c in configs]
    scores[-1], scores[-2], scores[-3] = ValueError("no good"), math.nan, [1.0]
    return store_experiment(configs, scores, grid="abc", gpus=True), configs


def test_winner_is_copyable_and_selection_links_every_view(store_experiment, open_report):
    results, configs = store_grid(store_experiment)
    os.mkdir(results[29].path)
    Path(results[29].path, "stdout").write_text("10%\r100%\n\x1b[1mlast words")
    page = open_report(results)
    assert draw_plots(page) == KINDS
    assert ast.literal_eval(page.inner_text("#winner pre")) == configs[0]
    page.click("#winner >> text=Copy as JSON")
    assert json.loads(page.inner_text("#winner pre")) == configs[0]

    page.locator("[data-kind=best] .trace:nth-child(2) .point").first.click(force=True)
    page.wait_for_selector("#details >> text=t00000")
    marked = page.locator(".plot:has(.marks > *)").evaluate_all(
        "plots => plots.map(plot => plot.dataset.kind)"
    )
    assert set(marked) == KINDS - {"importance"} and "t00000" in page.inner_text("#trials .selected")
    page.click("#failures button")
    details = page.inner_text("#details")
    assert "no good" in details and "100%\nlast words" in details and "10%" not in details


def test_table_sorts_and_filters_by_column_and_drives_curves(store_experiment, open_report):
    page = open_report(store_grid(store_experiment)[0])
    assert read_column(page, 3)[:3] == ["2", "2", "3"] and page.inner_text("#range") == "1-25 of 30"
    for name, condition, expected_count in [
        ("a", "10", 10),
        ("b", ">= 1, < 3", 12),
        ("status", "pruned", 1),
        ("reason", "~GOOD", 1),
        ("c", "!= x", 15),
    ]:
        page.get_by_label(f"Filter {name}", exact=True).fill(condition)
        assert len(read_column(page, 1)) == expected_count, name
        page.get_by_label(f"Filter {name}", exact=True).fill("")
    for _ in range(2):
        page.click("#trials th:nth-child(3) button")
    assert read_column(page, 3)[:2] == ["103", "102"]
    page.select_option("#curve-metric", "m5")
    page.locator("[data-kind=curves] .ytitle", has_text="m5").wait_for()
    assert read_column(page, 1)[0] in page.locator("[data-kind=curves] .legendtext").all_text_contents()


def test_page_follows_dark_theme_and_narrow_window(store_experiment, open_report):
    page = open_report(store_grid(store_experiment)[0], width=380, color_scheme="dark")
    draw_plots(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    text_colour = page.evaluate("getComputedStyle(document.querySelector('.xtitle')).fill")
    assert text_colour == "rgb(219, 226, 234)"


def test_user_text_is_never_markup(store_experiment, open_report):
    strings = ["</script><img src=x onerror=alert(1)>", "<a href='x'>a</a>", "<b>b</b>&amp;$x$", "%{x}\ud800"]
    configs = [{strings[2]: string, strings[1]: n} for string in strings for n in range(3)]
    scores = [[1.0, float(n)] for n in range(11)] + [RuntimeError(strings[0])]
    page = open_report(store_experiment(configs, scores, name=strings[0], metric="<i>m</i>", grid=strings))
    assert draw_plots(page) == KINDS
    page.click("#failures button")
    assert page.inner_text("h1") == strings[0] and strings[0] in page.inner_text("#failures")
    assert page.locator("img, b, i, svg a").count() == 0
    assert strings[0] in read_column(page, 4) and strings[2] in page.inner_text("#trials thead")
    for kind in ("heatmap", "parallel"):
        labels = page.locator(f"[data-kind={kind}] text").all_text_contents()
        assert strings[1] in labels and labels.count(strings[2]) == 2, kind


def test_search_without_results_has_a_report(store_experiment, open_report):
    page = open_report(store_experiment([], []))
    assert draw_plots(page) == set() and page.inner_text("#range") == "No trials"
    page = open_report(store_experiment([{"a": 1}, {"a": 2}], [None, ValueError("early")], name="second"))
    assert draw_plots(page) == {"timeline"} and "No trial has a value of loss yet" in page.inner_text("main")


def test_folds_show_means_and_winners(store_experiment, open_report):
    folds = [
        store_experiment([{"a": 1}, {"a": 2}], scores, name=f"f{n}")
        for n, scores in enumerate([[0, 2], [9, 3]])
    ]
    page = open_report(*folds)
    assert page.inner_text(".score") == "2.5 ± 0.71" and "configs" in draw_plots(page)
    assert "f1\t3\ta=2" in page.inner_text("#winner")


def test_ten_thousand_trials_create_a_bounded_document(store_experiment, open_report):
    draw = random.Random(0).random
    configs = [{"a": n % 20, "b": n // 20 % 10, "lr": 10 ** (-4 * draw())} for n in range(10_000)]
    page = open_report(store_experiment(configs, [[2.0, config["lr"]] for config in configs], grid="ab"))
    assert draw_plots(page) == KINDS and page.evaluate("document.querySelectorAll('*').length") < 25_000
    page.get_by_label("Filter trial").fill("t09999")
    assert read_column(page, 1) == ["t09999"]
