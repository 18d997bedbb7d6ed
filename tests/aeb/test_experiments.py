import pytest
import torch

from bench.accuracy import regularisers, tasks


@pytest.mark.parametrize("method", [regularisers.NONE, regularisers.WEIGHT_DECAY, regularisers.PRIOR])
def test_networks_trained_side_by_side_do_not_affect_each_other(method):
    experiment = tasks._linear_experiment(tasks.synthetic(2, inputs=4, outputs=5), seeds=2)
    experiment.steps, rows = 30, torch.arange(40).view(2, 20)

    def scores(settings):
        networks = regularisers._Networks(experiment, method, settings)
        networks.train(rows)
        return networks.scores(*experiment.data[2:], rows)

    together = scores([1e-3, 1e-2])
    torch.testing.assert_close(together, torch.cat([scores([1e-3]), scores([1e-2])]))
    assert not torch.allclose(together[:2], together[2:])
