"""The faster copy of a backbone gives the results of the network itself, and leaves that as it was."""

import numpy as np
import pytest
import torch

from fas_monai.images.admission import Verdict
from fas_monai.networks import Classifier, Design
from fas_monai.networks.outliers import early_features, early_layer
from fas_monai.runs.predictor import Predictor, Reading


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This build of PyTorch lacks oneDNN.")
@pytest.mark.parametrize("backbone", ["test_resnet", "test_efficientnet", "densenet121"])
def test_the_copy_scores_as_the_network_does(backbone):
    torch.manual_seed(0)
    images, network = torch.randn(3, 3, 128, 128), Classifier(backbone, 2, design=Design([128, 128], views=2))
    with torch.no_grad():
        network.head.weight.normal_(std=0.1)
        for norm in (module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            norm.weight.uniform_(0.5, 1.5), norm.bias.normal_(std=0.1)
            norm.momentum = 1
        network(images)
    layer = early_layer(network.eval(), images[:1])
    with torch.no_grad(), early_features(network, layer) as early:
        expected = network(images).numpy()
    weights = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    predictor, readings = Predictor(network, None, "cpu"), [Reading(Verdict(), image) for image in images]
    predictor.early_layer = layer

    with torch.profiler.profile() as profile:
        results = predictor.score(readings, features=True)
    assert "mkldnn::_convolution_pointwise" in {event.name for event in profile.events()}
    np.testing.assert_allclose([result.logits for result in results], expected, atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose([result.early for result in results], early[0], atol=1e-4)
    features = torch.tensor(np.array([result.features for result in results]))
    np.testing.assert_allclose(network.head(features).detach(), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(network.state_dict(), weights, rtol=0, atol=0)

    network.calibration[1] += 1
    np.testing.assert_allclose(predictor.score(readings[:1])[0].logits, expected[0] + 1, atol=1e-4, rtol=1e-4)
    (gradient,) = torch.autograd.grad(predictor.network(point := images[:1].requires_grad_()).sum(), point)
    assert gradient.any()
