"""What training scripts commonly do to a model, beside plain PyTorch."""

import torch
from torch.optim import swa_utils

from twins import Stack, Twins, assert_same_bits, stack_loss


def test_averages_of_the_weights_follow_training():
    twins = Twins(Stack(), weights="host")
    with twins.engine:
        models = (twins.model, twins.reference)
        decay = swa_utils.get_ema_multi_avg_fn(0.5)
        averages = [swa_utils.AveragedModel(model, multi_avg_fn=decay) for model in models]
        for _ in range(3):
            twins.backward_and_step(stack_loss)
            for average, model in zip(averages, models, strict=True):
                average.update_parameters(model)
        torch.testing.assert_close(*(average.state_dict() for average in averages))


def test_weights_that_are_swapped_through_data_come_back():
    twins = Twins(Stack(), weights="host")
    with twins.engine:
        weight = twins.model.blocks[1].weight
        before, backup = weight.detach().clone(), weight.data
        weight.data = torch.zeros_like(before)
        assert not weight.any()
        assert_same_bits(backup.clone(), before)
        weight.data = backup
        twins.train(stack_loss)


def test_a_hook_that_is_added_after_offload_can_edit_the_gradient():
    def clamp(parameter):
        if parameter.grad is not None:
            parameter.grad.clamp_(min=0)

    twins = Twins(Stack())
    with twins.engine:
        for model in (twins.model, twins.reference):
            model.blocks[1].weight.register_post_accumulate_grad_hook(clamp)
        twins.backward(stack_loss)
        twins.step()
        twins.check()


def test_moving_the_model_to_where_it_is_keeps_its_gradients():
    twins = Twins(Stack())
    with twins.engine:
        twins.backward(stack_loss)
        twins.model.to(twins.engine.device).float()
        twins.step()
        twins.model.to(twins.engine.device)
        twins.check()
