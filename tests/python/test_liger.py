"""Beside Liger's real patches, in either order. Its kernels cannot run on a CPU, and need not."""

import copy
import warnings

import pytest
import tilemlp
from support import assert_same, paths_taken, step, tokens, twins
from test_models import build, lora, train_step

pytestmark = pytest.mark.host

ONLY_MLPS = {"rope": False, "rms_norm": False, "fused_linear_cross_entropy": False}


@pytest.fixture
def liger():
    """Its patches also replace classes in transformers, which are put back afterwards."""
    package = pytest.importorskip("liger_kernel.transformers")
    from transformers.models.gemma2 import modeling_gemma2
    from transformers.models.llama import modeling_llama
    from transformers.models.phi3 import modeling_phi3

    before = {one: dict(vars(one)) for one in (modeling_gemma2, modeling_llama, modeling_phi3)}
    yield package
    for module, names in before.items():
        vars(module).update(names)


def apply(liger, family, model=None):
    getattr(liger, f"apply_liger_kernel_to_{family}")(model=model, **ONLY_MLPS)


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
@pytest.mark.parametrize("patches", ["the class", "the instance"])
def test_patch_takes_the_mlps_over(liger, family, patches):
    plain = build(family)
    if patches == "the class":
        apply(liger, family)
        model = build(family)
        model.load_state_dict(plain.state_dict())
    else:
        model = copy.deepcopy(plain)
        apply(liger, family, model)
    theirs = model.model.layers[0].mlp.forward
    assert theirs.__module__.startswith("liger_kernel")

    report = tilemlp.patch(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tilemlp")
        assert_same(train_step(model), train_step(plain))
    assert (len(report.generated), paths_taken(report)) == (2, {"generated"})
    tilemlp.unpatch(model)
    assert model.model.layers[0].mlp.forward == theirs
    assert not model.model._forward_pre_hooks


def test_adapters_on_mlps_that_were_ligers(liger):
    model = build("llama")
    plain = lora(copy.deepcopy(model))
    apply(liger, "llama", model)
    model = lora(model)
    tilemlp.patch(model, rows=16)
    assert_same(train_step(model), train_step(plain))


def test_ligers_tiled_mlp_is_taken_over(liger):
    plain = build("llama").model.layers[0].mlp
    theirs = liger.LigerTiledSwiGLUMLP(plain.config)
    theirs.load_state_dict(plain.state_dict())
    model, _, report = twins(theirs)
    x = tokens(9)
    assert_same(step(model, x), step(plain, x))
    assert paths_taken(report) == {"generated"}


@pytest.mark.parametrize(("family", "setting"), [("llama", "swiglu"), ("gemma2", "geglu")])
def test_the_next_step_warns_once_if_liger_comes_later(liger, monkeypatch, family, setting):
    from liger_kernel import ops

    for kernel in (ops.LigerSiLUMulFunction, ops.LigerGELUMulFunction):
        monkeypatch.setattr(kernel, "apply", lambda gate, up, *_: gate * up)
    base = build(family)
    report = tilemlp.patch(base)
    model = lora(base)  # which calls the head's forward without its hooks
    apply(liger, family, base)
    with pytest.warns(UserWarning, match=f"2 MLPs.* {setting}=False") as caught:
        train_step(model)
        train_step(model)
    assert sum("Liger" in str(warning.message) for warning in caught) == 1
    assert str(report).startswith("tilemlp: 0 generated, 0 generic, 2 replaced, 0 skipped")


def test_the_setting_that_the_warning_names_keeps_our_forward(liger):
    model, plain, report = twins(build("llama"))
    liger.apply_liger_kernel_to_llama(model=model, swiglu=False, **ONLY_MLPS)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tilemlp")
        assert_same(train_step(model), train_step(plain))
    assert paths_taken(report) == {"generated"}
