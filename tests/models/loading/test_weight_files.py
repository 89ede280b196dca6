"""Published weights, in each of torch's file formats."""

import pickle

import pytest
import torch
from torch.testing import assert_close

from scadapter.configs.errors import UserError
from scadapter.models.loading.weight_files import read_tensors

both_formats = pytest.mark.parametrize("is_zip", [False, True], ids=["before-1.6", "zip"])


@both_formats
def test_every_kind_of_tensor_comes_back_exactly(is_zip, tmp_path):
    whole = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    weights = torch.nn.BatchNorm2d(3).state_dict()
    weights |= {"whole": whole, "view": whole[1:, ::2].T, "empty": torch.zeros(0, 2)}
    weights |= {"parameter": torch.nn.Parameter(2 * whole)}
    kinds = (torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.bool)
    weights |= {str(kind): (9 * whole).to(kind) for kind in kinds}
    torch.save(weights, tmp_path / "model.th", _use_new_zipfile_serialization=is_zip)
    assert_close(read_tensors(tmp_path / "model.th"), weights, atol=0, rtol=0)


@both_formats
def test_a_pickle_that_would_run_code_is_refused(is_zip, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    torch.save({"weight": Trap()}, tmp_path / "trap.pth", _use_new_zipfile_serialization=is_zip)
    (tmp_path / "bare.pth").write_bytes(pickle.dumps(Trap(), 2))
    for name in ("trap.pth", "bare.pth"):
        with pytest.raises(UserError, match="more than named tensors"):
            read_tensors(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


def test_an_old_file_that_is_cut_anywhere_is_refused(tmp_path):
    path = tmp_path / "model.th"
    torch.save(torch.nn.Linear(3, 2).state_dict(), path, _use_new_zipfile_serialization=False)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match="is damaged"):
            read_tensors(path)
