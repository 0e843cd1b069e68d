import importlib
from xml.etree import ElementTree

import pytest

from bench import chart


def test_a_bar_is_the_geometric_mean_against_the_fastest_peers():
    first, second = chart.HEADLINES[:2]
    records = [
        {"suite": first.suite, "title": first.title, "ours": 1.0, "peers": {"fast": 2.0, "slow": 50.0}},
        {"suite": first.suite, "title": first.title, "ours": 0.5, "peers": {"fast": 4.0}},
        {"suite": "other", "title": first.title, "ours": 1.0, "peers": {"fast": 99.0}},
    ]
    assert chart.mean_ratio(first, records) == pytest.approx(4)
    with pytest.raises(SystemExit, match=f"run the suite {second.suite}"):
        chart.mean_ratio(second, records)
    svg = ElementTree.fromstring(chart.draw({first: 4.0, second: 2.0}))
    assert [bar.get("width") for bar in svg.findall("{*}rect")] == ["360", "180"]


@pytest.mark.parametrize("headline", chart.HEADLINES, ids=lambda headline: headline.work)
def test_a_headline_names_one_comparison(headline):
    pytest.importorskip("fbgemm_gpu")
    comparisons = importlib.import_module(f"bench.suites.{headline.suite}").COMPARISONS
    assert sum(comparison.title.startswith(headline.title) for comparison in comparisons) == 1
