import pytest

from cortex_worker.base.bm25 import Bm25Index
from cortex_worker.base.errors import ConfigError
from cortex_worker.config.loader import load_config
from harness.fleet import write_config

TEXTS = ["getUserAddress", "list_companies", "close-ticket", "天気を調べる", "Größe ändern", ""]


@pytest.mark.parametrize(
    ("query", "expected_indexes"),
    [
        ("ADDRESSES", [0]),
        ("a company", [1]),
        ("closing", [2]),
        ("明日の天気", [3]),
        ("GRÖSSE", [4]),
    ],
)
def test_search_normalises_case_and_inflection_and_handles_unspaced_text(query, expected_indexes):
    assert Bm25Index(TEXTS).search(query) == expected_indexes


@pytest.mark.parametrize(
    ("agent", "expected_error"),
    [
        ({"steering": {"replan_at": 0.9}}, "must not exceed `wrap_up_at`"),
        ({"acceptance": {"enabled": True}, "execution_mode": "static"}, "other than `static`"),
    ],
)
def test_ineffective_settings_are_rejected(tmp_path, model, agent, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        load_config(write_config(tmp_path, model, agent=agent))
