import numpy as np
import torch

from deepseek_det_kernels.transfer import GraphUploader


def test_a_graphs_uploads_have_new_values_at_the_addresses_of_equal_shapes(device):
    uploader = GraphUploader(torch.device(device), 64)

    def step(value, length):
        upload = uploader.rewound()
        arrays = [np.full(length, value), np.full((2, 3), value / 2), np.full(length, -value)]
        tensors = [*upload(*arrays[:2]), *upload(arrays[2]), *upload(arrays[2] > 0)]
        assert [x.tolist() for x in tensors[:3]] == [array.tolist() for array in arrays]
        return [x.data_ptr() for x in tensors]

    first = step(1, 5)
    assert step(3, 9) != first
    assert step(7, 5) == first == sorted(set(first))
    assert not any(address % 16 for address in first)
