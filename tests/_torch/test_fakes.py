from operator import methodcaller

import pytest
import torch

from cachetune import prepare


class Weight(torch.nn.Parameter):
    pass


@pytest.mark.parametrize("kind", [torch.Tensor, Weight])
@pytest.mark.parametrize(
    "write",
    [
        *(methodcaller(name, 3) for name in ("add_", "sub_", "mul_", "div_", "fill_", "pow_", "clamp_min_")),
        *map(methodcaller, ("zero_", "normal_", "neg_")),
        lambda x: x.data.add_(x),
        lambda x: x.__setitem__(0, 5),
        lambda x: x.copy_(torch.tensor([7.0])),
        lambda x: torch.add(x, 1, out=x),
        lambda x: torch._foreach_add_([x], 1),
    ],
)
def test_no_operation_writes_to_a_real_tensor(write, kind):
    x = torch.full([1], 2.0).as_subclass(kind)
    assert prepare(lambda: write(x)).complete and x.tolist() == [2]
