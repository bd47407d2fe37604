"""The registry of test methods."""

import numpy as np
import pytest

from permscreen.config.settings import Settings
from permscreen.errors import InputError
from permscreen.screen.analysis import Analysis, Exposure
from permscreen.screen.methods import create_method, resolve_settings
from permscreen.screen.methods.base import Method
from permscreen.screen.methods.registry import METHODS, MethodSpec, get_side, validate_settings
from permscreen.screen.methods.validation import validate_method


def build_analysis(column_count=2, sample_count=40):
    zeros = np.zeros(sample_count, np.int64)
    z = np.random.default_rng(0).normal(size=(sample_count, column_count))
    return Analysis(zeros, z, zeros, zeros, (Exposure("x", np.arange(10)),))


@pytest.mark.parametrize(
    ("name", "resampling"),
    [(name, resampling) for name, spec in METHODS.items() for resampling in ("adaptive", *spec.comparators)],
)
def test_every_entry_resolves(name, resampling):
    settings = Settings(test={"method": name}, resampling={"method": resampling})
    validate_method(build_analysis(), settings)
    assert isinstance(create_method(build_analysis(), settings), Method)


def test_new_method_needs_only_entry(monkeypatch):
    spec = MethodSpec(description="a toy test", factory="permscreen.screen.methods.gcm:GCM", fixed_side="left")
    monkeypatch.setitem(METHODS, "toy", spec)
    settings = Settings(test={"method": "toy"})
    validate_method(build_analysis(), settings)
    assert type(create_method(build_analysis(), settings)).__name__ == "GCM"
    assert get_side(settings) == "left"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"test": {"method": "scor"}}, "Did you mean 'score'"),
        ({"test": {"method": "gcm", "studentize": "information"}}, "needs `method: score`"),
        ({"test": {"method": "pcm"}, "resampling": {"method": "dcrt"}}, "cannot calibrate .* supports score, gcm"),
    ],
)
def test_unsupported_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        validate_settings(Settings.model_validate(settings))


@pytest.mark.parametrize(
    ("test", "column_count", "expected"),
    [
        ({"method": "gcm"}, 2, "ridge"),
        ({"method": "pcm"}, 30, "lasso"),
        ({"method": "gcm", "learner": "linear"}, 30, "linear"),
        ({"method": "score"}, 2, None),
    ],
)
def test_resolved_settings_record_learner(test, column_count, expected):
    learner = resolve_settings(build_analysis(column_count), Settings(test=test)).test.learner
    assert getattr(learner, "name", None) == expected
