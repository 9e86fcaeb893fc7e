"""The plugin's switch, and its checks of vLLM's hooks."""

import importlib
import sys

import pytest

from tccl.vllm import require_platform, select_platform
from tccl.vllm.hooks import HookError, in_later_releases, overriding, relying_on_vllm


@pytest.mark.parametrize("value", [None, "", "0"])
def test_it_is_off_without_the_variable(monkeypatch, value):
    monkeypatch.delenv("TCCL_VLLM", raising=False)
    if value is not None:
        monkeypatch.setenv("TCCL_VLLM", value)
    assert select_platform() is None
    require_platform()
    assert "vllm" not in sys.modules


def test_a_bad_value_is_refused(monkeypatch):
    monkeypatch.setenv("TCCL_VLLM", "yes")
    with pytest.raises(ValueError, match="TCCL_VLLM is 'yes', expected 0 or 1"):
        require_platform()


class Theirs:
    def step(self, tokens):
        pass


def test_an_override_must_have_something_to_override():
    class Renamed(Theirs):
        def run(self, tokens):
            pass

    with pytest.raises(HookError, match=r"Theirs has no method run.*written for vLLM"):
        overriding(Renamed)


def test_an_override_in_a_mixin_must_take_the_same_parameters():
    class Mixin:
        def step(self):
            pass

    with pytest.raises(HookError, match=r"Theirs.step takes \(self, tokens\), not \(self\)"):
        overriding(type("Ours", (Mixin, Theirs), {}))


def test_an_override_may_pass_its_parameters_on_or_be_for_later_releases():
    class Ours(Theirs):
        def step(self, *arguments, **options):
            pass

        @in_later_releases
        def rest(self, seconds):
            pass

    assert overriding(Ours) is Ours

    class Later(Theirs):
        def rest(self):
            pass

    with pytest.raises(HookError, match=r"Later.rest takes \(self\), not \(self, seconds\)"):
        overriding(type("Both", (Ours, Later), {}))


def test_only_vllms_own_missing_names_count_as_a_change():
    with pytest.raises(HookError, match="No module named 'vllm"), relying_on_vllm():
        importlib.import_module("vllm.moved")
    with pytest.raises(ModuleNotFoundError), relying_on_vllm():
        importlib.import_module("tccl.moved")
