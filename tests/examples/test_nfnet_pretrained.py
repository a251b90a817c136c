"""Reading timm's weights. test_nfnet_reference.py checks the logits."""

import dataclasses
import functools
import pickle
import time

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from examples.common.run import UsageError
from examples.nfnet import classifier, cli, from_timm_state_dict, pretrained
from examples.nfnet.parallel import Devices
from examples.nfnet.recipe import PRESETS
from tests.examples.nfnet_helpers import TINY_MODEL, timm_tensors_for, write_folder

pytestmark = pytest.mark.usefixtures("shared_compiler")


@pytest.fixture(scope="module")
def tensors():
    return timm_tensors_for(TINY_MODEL, 2)


@pytest.fixture
def weights(tmp_path, tensors, monkeypatch):
    """A file for a tiny stand-in for F0, which always answers class 1."""
    monkeypatch.setitem(
        PRESETS, "F0", dataclasses.replace(PRESETS["F0"], model=TINY_MODEL)
    )
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file(tensors | {"head.fc.bias": np.float32([0, 50])}, path)
    return str(path)


def test_predict_and_evaluate_take_a_file_or_a_name(
    weights, tmp_path, monkeypatch, capsys
):
    hub = {("timm/dm_nfnet_f0.dm_in1k", "model.safetensors"): weights}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *key: hub[key])
    folder = write_folder(tmp_path / "data") / "val"
    (folder / "blue" / "0.JPEG").write_text("")
    assert cli.main(["evaluate", weights, "--data", str(folder), "--size", "8"]) == 0
    said = capsys.readouterr().out
    assert "top-1 60.00% on 5 images. Unreadable images skipped: 1" in said
    image = str(folder / "red" / "0.JPEG")
    assert cli.main(["predict", "timm/dm_nfnet_f0.dm_in1k", image, "--size", "8"]) == 0
    assert capsys.readouterr().out == f"{image}: class 1 100.0%, class 0 0.0%\n"


@pytest.mark.parametrize(("numerics", "side"), [("timm", 284), ("paper", 288)])
def test_numerics_choose_the_crop(weights, numerics, side):
    loading = classifier.Loading(numerics=numerics)
    recipe = classifier.load(weights, loading, Devices("jit", 1)).network.recipe
    assert (recipe.test_size, recipe.test_size + recipe.test_margin) == (256, side)
    assert recipe.model.numerics == numerics


def test_the_variant_is_read_from_the_names():
    keys = [f"stages.{s}.{j}.skipinit_gain" for s in range(2) for j in range(3 + 3 * s)]
    assert pretrained.variant_of(dict.fromkeys(keys)) == "F2"
    with pytest.raises(UsageError, match="dm_nfnet"):
        pretrained.variant_of({"conv1.weight": 0})


def test_bfloat16_files_become_float32(tensors, tmp_path):
    narrow = {key: x.astype(jnp.bfloat16) for key, x in tensors.items()}
    safetensors.numpy.save_file(narrow, tmp_path / "w.safetensors")
    read = pretrained.read_tensors(str(tmp_path / "w.safetensors"))
    kernel = from_timm_state_dict(read, TINY_MODEL).head.kernel[...]
    expected = narrow["head.fc.weight"].T.astype(np.float32)
    np.testing.assert_array_equal(kernel, expected, strict=True)


def test_tensors_that_do_not_fit_are_named(tensors):
    key = "stages.0.0.conv1.weight"
    for changed, cause in [
        ({k: x for k, x in tensors.items() if k != key}, rf"1 missing \['{key}"),
        (tensors | {"other": 0}, r"1 unexpected \['other"),
        (tensors | {key: tensors[key].T}, f"{key} has shape"),
    ]:
        with pytest.raises(UsageError, match=cause):
            from_timm_state_dict(changed, TINY_MODEL)
    with pytest.raises(UsageError, match="variant='F7'"):
        from_timm_state_dict(tensors, "F7")


def test_a_pickle_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "w.pth").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UsageError, match="not a safetensors file"):
        pretrained.read_tensors(str(tmp_path / "w.pth"))
    assert not (tmp_path / "ran").exists()


def test_missing_weights_are_named(monkeypatch):
    def offline(*_):
        raise OSError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(UsageError, match="Could not download timm/absent: offline"):
        pretrained.read_tensors("timm/absent")
    with pytest.raises(UsageError, match="neither a file nor"):
        pretrained.read_tensors("weights/absent.safetensors")


def test_a_download_that_is_cut_off_is_named(
    cutting_server, tmp_path, monkeypatch, caplog
):
    download = functools.partial(
        huggingface_hub.hf_hub_download,
        endpoint=cutting_server,
        cache_dir=tmp_path,
        token=False,
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.delenv("HF_HUB_VERBOSITY", raising=False)
    huggingface_hub.logging.set_verbosity_warning()
    monkeypatch.setattr(time, "sleep", lambda _: None)  # Between its attempts.
    with pytest.raises(UsageError, match=r"download timm/cut: .*closed connection"):
        pretrained.read_tensors("timm/cut")
    assert "resume" not in caplog.text
