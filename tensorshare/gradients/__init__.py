"""`ts.schedule_gradients`, which runs inside a data-parallel job and hides its transfers behind compute."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from tensorshare.gradients.model import ScheduledModel


def schedule_gradients(model: "torch.nn.Module", optimizer: "torch.optim.Optimizer") -> "ScheduledModel":
    """Train data-parallel as `DistributedDataParallel` does, but wait less for the network.

    The next forward pass starts while gradients still travel, and each layer is updated just before it is
    used. The weights come out as DDP's do. Whatever needs all gradients at once, such as clipping by global
    norm, still works and makes each step wait, which is said once. NCCL is untested.

    Every rank calls this after `init_process_group`, with its model already on its device.

    Returns:
        A wrapper with DDP's `module` and `no_sync`. The model that was given is scheduled too.

    Raises:
        InputError: If there is no process group, or the model is wrapped already or differs between ranks.

    Example:
        >>> torch.distributed.init_process_group("gloo")
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> model = ts.schedule_gradients(model, optimizer)
    """
    from tensorshare.gradients.model import ScheduledModel

    return ScheduledModel(model, optimizer)
