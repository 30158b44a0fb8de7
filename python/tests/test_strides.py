"""Tensors come back laid out in memory as they were."""

import numpy as np
import parablob
import pytest
import torch
from support import assert_same


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.pblob"


def in_many_layouts():
    images = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    return [
        images,
        torch.nn.Parameter(images),
        torch.randn(4, 3, 1, 1).to(memory_format=torch.channels_last),
        torch.randn(2, 3, 4).bfloat16().permute(1, 2, 0),
        torch.randn(1, 5).T,
    ]


@pytest.mark.parametrize("save", [parablob.save, torch.save])
@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"device": "meta"}])
def test_dense_strides_come_back_and_keep_their_ties(path, save, options):
    saved = in_many_layouts()
    save([*saved, saved[0][:, :, ::2]], path)
    *loaded, with_gaps = parablob.load(path, **options)
    assert [each.stride() for each in loaded] == [each.stride() for each in saved]
    assert with_gaps.is_contiguous() and loaded[0].data_ptr() == loaded[1].data_ptr()
    if "device" not in options:
        assert_same(saved, loaded)


def test_arrays_keep_their_order_in_memory(path, tmp_path):
    cube = np.arange(24.0).reshape(2, 3, 4)
    saved = [np.asfortranarray(cube), cube.transpose(1, 2, 0)]
    parablob.save([*saved, cube[::-1]], path)
    np.save(tmp_path / "a.npy", saved[0])
    *loaded, reversed_rows = parablob.load(path)
    for expected, found in zip(
        [*saved, saved[0]], [*loaded, parablob.load(tmp_path / "a.npy")], strict=True
    ):
        assert found.strides == expected.strides and (found == expected).all()
    assert (reversed_rows == cube[::-1]).all()
    assert parablob.load(path, framework="torch")[0].stride() == (1, 2, 6)


def test_a_fused_optimizer_of_a_channels_last_model_goes_on_exactly(path):
    model = torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    twin = torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    first, second = (torch.optim.AdamW(each.parameters(), fused=True) for each in (model, twin))
    images = torch.randn(1, 2, 4, 4)

    def step(module, optimizer):
        module(images).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(model, first)
    parablob.save({"model": model.state_dict(), "optimizer": first.state_dict()}, path)
    parablob.load_into(path, {"model": twin}, strict=False)
    second.load_state_dict(parablob.load(path)["optimizer"])
    step(model, first)
    step(twin, second)
    assert_same(model.state_dict(), twin.state_dict())
