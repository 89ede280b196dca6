"""The page on which a user chooses renderings to leave out, in a real browser."""

from scadapter.data.storage.files import read_json
from tests.support.browser import blank_page
from tests.support.runs import run


def test_ticks_become_a_list_that_the_run_takes(copied, tmp_path):
    samples = read_json(copied / "triplets/index/renderings-violet-0000.json")["samples"]
    scores = sorted(meta["structure_score"] for meta in samples)
    settings = ["--discard-stale", "--until=triplets", f"styles.violet.min_structure={scores[2]}"]
    run(copied, *settings)
    with blank_page() as page:
        page.goto((copied / "triplets/review.html").as_uri())
        page.get_by_role("checkbox").first.check()
        page.select_option("#style", "violet")
        assert page.locator(".card").count() == 8
        assert f"structure {scores[-1]:.2f}" in page.locator(".card").last.inner_text()
        page.select_option("#show", "dropped")
        assert (
            page.get_by_text("dropped: lost its content").count()
            == page.locator(".card").count()
            == 2
        )
        page.select_option("#show", "kept")
        page.get_by_role("checkbox").last.check()
        page.reload()
        with page.expect_download() as download:
            page.get_by_text("Save the list of 2").click()
        download.value.save_as(tmp_path / "reject.txt")
    keys = (tmp_path / "reject.txt").read_text().split()
    assert sorted(key.partition("-")[2] for key in keys) == ["violet", "warm"]
    run(copied, *settings, f"triplets.reject={tmp_path}/reject.txt")
    rejected = read_json(copied / "triplets/rejected.json")["rejected"]
    assert sorted(key for key, why in rejected.items() if why == "listed") == keys
    assert len(rejected) == 4
