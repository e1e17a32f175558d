"""New networks from both of PyTorch's exporters train as they do in PyTorch."""

import numpy as np
import onnx
import pytest

import sardonyx as sx
from tests.support.oracle import onnxruntime_results
from tests.support.trainable import assert_same_weights

torch = pytest.importorskip("torch", reason="the torch extra is not installed")
pytest.importorskip("transformers", reason="the torch extra is not installed")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]

from tests.training.architectures import ARCHITECTURES  # noqa: E402

SETTINGS = {"lr": 0.02, "momentum": 0.5, "weight_decay": 0.1}
both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["torch.export", "TorchScript"])


def exported(name, dynamo, path):
    torch.manual_seed(0)
    make, batch = ARCHITECTURES[name]
    network = make().eval()
    torch.onnx.export(network, (batch(),), path, input_names=["x"], dynamo=dynamo, verbose=False)
    return network, batch


def elements(arrays):
    """In order of size, since exporters transpose, join and reorder parameters."""
    return np.sort(np.concatenate([np.ravel(array) for array in arrays]))


def elements_of(parameters):
    return elements(each.detach().numpy() for each in parameters)


@both_exporters
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_twenty_steps(name, dynamo, tmp_path):
    network, batch = exported(name, dynamo, path := tmp_path / "new.onnx")
    trainer = sx.Trainer(path, optimizer=sx.optim.SGD(**SETTINGS), device="cpu" if dynamo else "reference")
    np.testing.assert_array_equal(elements(trainer.weights.values()), elements_of(network.parameters()))

    optimizer = torch.optim.SGD(network.parameters(), **SETTINGS)
    for _ in range(20):
        scores = network(x := batch())
        scores = scores if scores.ndim == 4 else scores.movedim(-1, 1)
        labels = torch.randint(scores.shape[1], scores[:, 0].shape)
        loss = torch.nn.functional.cross_entropy(scores, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert trainer.step(x.numpy(), labels.numpy()) == pytest.approx(loss.item(), rel=2e-5)
    np.testing.assert_allclose(elements(trainer.weights.values()), elements_of(network.parameters()), 1e-4, 1e-5)

    trainer.export(result := tmp_path / "trained.onnx")
    onnx.checker.check_model(result, full_check=True)
    expected = network(x).detach().numpy()
    np.testing.assert_allclose(onnxruntime_results(str(result), {"x": x.numpy()})[0], expected, 1e-3, 1e-5)
    assert_same_weights(sx.Trainer(result).weights, trainer.weights)


@both_exporters
def test_patterns_choose_what_they_do_in_pytorch(dynamo, tmp_path):
    network, _ = exported("lora", dynamo, path := tmp_path / "new.onnx")
    for part in ("encoder.layer.1.", "lora_", "query.base.weight", "LayerNorm.bias"):
        expected = [each for name, each in network.named_parameters() if part in name]
        weights = sx.Trainer(path, trainable=f"*{part}*").weights
        assert len(weights) == len(expected)
        np.testing.assert_array_equal(elements(weights.values()), elements_of(expected))


@pytest.mark.parametrize("name", ["batch_norm", "fixed_tables", "llama", "spectrogram"])
def test_without_metadata(name, tmp_path):
    network, _ = exported(name, True, path := tmp_path / "new.onnx")
    model = onnx.load(path)
    for each in (model.graph, *model.graph.node, *model.graph.initializer, *model.graph.value_info):
        del each.metadata_props[:]
    weights = sx.Trainer(model).weights
    np.testing.assert_array_equal(elements(weights.values()), elements_of(network.parameters()))


def test_a_standardized_kernel_that_torchscript_stores_twice(tmp_path):
    """As in BiT and NFNet."""

    class Standardized(torch.nn.Conv2d):
        def forward(self, x):
            kernel = torch.nn.functional.batch_norm(self.weight.reshape(1, 4, -1), None, None, training=True)
            return torch.nn.functional.conv2d(x, kernel.reshape_as(self.weight), self.bias).mean((2, 3))

    torch.manual_seed(0)
    network, x, labels = Standardized(3, 4, 3).eval(), torch.randn(4, 3, 4, 4), torch.arange(4)
    torch.onnx.export(network, (x,), path := tmp_path / "new.onnx", dynamo=False)
    trainer = sx.Trainer(path, optimizer=sx.optim.SGD(0.1), device="reference")
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(x), labels).backward()
        optimizer.step()
        trainer.step(x.numpy(), labels.numpy())
    np.testing.assert_allclose(elements(trainer.weights.values()), elements_of(network.parameters()), atol=1e-5)
