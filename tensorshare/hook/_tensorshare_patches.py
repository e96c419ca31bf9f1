"""Lists all that the hook changes in a job's Python, and why, and installs it.

A patch replaces an attribute by a stand-in with the same name and signature, which pickles as the original
does. Unless its comment says otherwise, a stand-in only watches: the script gets what the original gives.
No error of ours reaches the script, since each way into the hook is wrapped in `harmless`.

Beside the patches, the hook uses only what Python and torch offer to observers, which `install` registers.
It sets one environment variable, in _tensorshare_ending.py. _tensorshare_script.py does all of its reading
of the script's code.
"""

from __future__ import annotations

import atexit
import os
import sys
from functools import partial

from . import _tensorshare_backward as backward
from . import _tensorshare_bars as bars
from . import _tensorshare_cuda as cuda
from . import _tensorshare_ending as ending
from . import _tensorshare_files as files
from . import _tensorshare_keras as keras
from . import _tensorshare_loggers as loggers
from . import _tensorshare_optimizers as optimizers
from . import _tensorshare_python as python
from . import _tensorshare_ranks as ranks
from . import _tensorshare_remarks as remarks
from . import _tensorshare_safetensors as safetensors
from . import _tensorshare_script as script
from . import _tensorshare_timeouts as timeouts
from . import _tensorshare_totals as totals
from . import _tensorshare_tqdm as tqdm
from ._tensorshare_hook import watcher
from ._tensorshare_patching import Importer, after, apply, before

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._tensorshare_patching import Wrap

_KERAS = {
    "callbacks.CallbackList.on_train_begin": before(keras.train_begins),
    "callbacks.CallbackList.on_epoch_begin": before(keras.epoch_begins),
    "callbacks.CallbackList.on_train_batch_end": after(keras.batch_ended),
    "callbacks.CallbackList.on_epoch_end": loggers.recording(loggers.of_keras),
    "callbacks.CallbackList.on_train_end": before(keras.train_ends),
    "Model.train_on_batch": keras.counting_lone_batches,
}
_LIGHTNING = {
    f"{loop}.{method}": before(note)
    for loop in ("_FitLoop", "FitLoop")  # The second is its name before version 2.
    for method, note in (("on_run_start", totals.lightning_begins), ("on_run_end", totals.training_ends))
}
_LIGHTNING_LOGGER = {"_LoggerConnector.log_metrics": loggers.recording(loggers.of_lightning)}
_TENSORBOARD = {
    "SummaryWriter.add_scalar": loggers.recording(loggers.of_scalar),
    "SummaryWriter.add_scalars": loggers.recording(loggers.of_scalars),
    "SummaryWriter.add_hparams": loggers.recording(loggers.of_hparams),
}

# By the name of a module, this has the patches that are applied once it is loaded, each by its path in there.
PATCHES: dict[str, dict[str, Wrap]] = {
    "torch": {
        # A step that is skipped after an overflow, or replayed from a graph, fires no optimizer hook.
        "amp.GradScaler.step": optimizers.counting_skips,
        "cuda.CUDAGraph.capture_begin": after(optimizers.capture_began),
        "cuda.CUDAGraph.capture_end": before(optimizers.capture_ends),
        "cuda.CUDAGraph.replay": after(optimizers.replayed),
        # Backward passes are the steps of a script with no optimizer. Making one puts these originals back.
        "autograd._engine_run_backward": backward.counting_passes,
        "autograd.backward": backward.counting_passes_in_old_torch,
        "optim.Optimizer.__init__": backward.noting_optimizers,
    },
    # Keras' batches are steps, and `fit` knows their total. No callback can be registered for all fits.
    "keras": _KERAS,
    "tf_keras": _KERAS,
    # A bar gives the total, and its moves are the steps of a script with no better source. All of tqdm's
    # bars derive from this class.
    "tqdm.std": {
        "tqdm.__init__": after(tqdm.made),
        "tqdm.__iter__": tqdm.following_items,
        "tqdm.update": before(tqdm.updated),
        "tqdm.reset": after(tqdm.was_reset),
        "tqdm.close": before(tqdm.closed),
    },
    # These calls show that the open bars are for training. JAX traces a compiled step at its first call.
    "jax._src.interpreters.ad": {"linearize": before(bars.on_gradient)},
    "tensorflow.python.eager.backprop": {"GradientTape.__init__": before(bars.on_gradient)},
    "sklearn.base": {"BaseEstimator._validate_params": before(bars.on_estimator)},
    # Lightning and the Hugging Face Trainer know their totals.
    "lightning.pytorch.loops.fit_loop": _LIGHTNING,
    "pytorch_lightning.loops.fit_loop": _LIGHTNING,
    "transformers.trainer_callback": {
        "CallbackHandler.on_train_begin": before(totals.trainer_begins),
        "CallbackHandler.on_train_end": before(totals.training_ends),
        "CallbackHandler.on_log": loggers.recording(loggers.of_trainer),
    },
    # What goes to a logging library is also a metric of the job. Its own files may be anywhere, or nowhere.
    "lightning.pytorch.trainer.connectors.logger_connector.logger_connector": _LIGHTNING_LOGGER,
    "pytorch_lightning.trainer.connectors.logger_connector.logger_connector": _LIGHTNING_LOGGER,
    "torch.utils.tensorboard.writer": _TENSORBOARD,
    "tensorboardX.writer": _TENSORBOARD,
    "wandb.sdk.wandb_run": {"Run.log": loggers.recording(loggers.of_wandb)},
    "wandb.sdk.lib.noop_run": {"NoopRun.log": loggers.recording(loggers.of_wandb)},
    # Without this, jobs that save to one path would replace each other's files.
    "safetensors": {"serialize_file": safetensors.renaming_in_python},
    # These change what a script sees: their timeouts leave out the time for which the job is stopped.
    "queue": {"time": timeouts.job_clock},
    "subprocess": {"_time": timeouts.job_clock},
    "threading": {"_time": timeouts.job_clock, "Event.wait": timeouts.waiting_out_stops},
    "multiprocessing.connection": {"time": timeouts.with_job_clock},
    "multiprocessing.queues": {"time": timeouts.with_job_clock},
}


def _add_for_workers(dry_run: bool) -> None:
    """Pin a process of a multi-worker job to its core, and add its patches."""
    if "LOCAL_RANK" in os.environ:
        ranks.pin_to_core(int(os.environ["LOCAL_RANK"]))
    # These change what a script sees: torchrun is refused within a rank, and told the layout on a cluster.
    launcher = PATCHES["torch.distributed.launcher.api"] = {}
    if os.environ[files.ROLE_VARIABLE] == "rank":
        launcher["LaunchConfig.__post_init__"] = before(ranks.refuse_launch)
    elif os.environ.get("PET_NNODES", "1") != "1":
        launcher["LaunchConfig.__post_init__"] = after(ranks.direct_launch)
    if dry_run:  # A profile tells how long each rank waits for the others, and whether that is under DDP.
        waits = ranks.Waits()
        watcher.waited_s = waits.seconds
        PATCHES["torch.distributed"] = dict.fromkeys(ranks.BLOCKING_CALLS, waits.timing_call)
        PATCHES["torch.autograd"] = {"backward": waits.timing_backward}
        PATCHES["torch.nn.parallel.distributed"] = {
            "DistributedDataParallel.__init__": before(ranks.ddp_made)
        }


def _give_way(job: files.JobFiles) -> None:
    """Have the job stand still for a service: after steps, in a forward hook of torch, and before imports."""
    from ._tensorshare_yielding import Yielder

    with remarks.ignoring(OSError):  # The job cannot be throttled then, but it can still be paused.
        yielder = Yielder(job.path, watcher.publish)
        watcher.after_step = yielder.after_step
        sys.meta_path.insert(0, yielder)


@remarks.harmless
def install() -> None:
    """Start to watch this process. Outside a job this does nothing."""
    job = files.this_job()
    if not job.path:
        return
    remarks.harmless(ending.install)(job.scripts)
    script.on_start()
    remarks.harmless(python.describe)(job.pythons)
    atexit.register(bars.on_exit)
    os.register_at_fork(after_in_child=bars.chooser.reset)
    if os.path.exists(job.beside):
        _give_way(job)
    if files.ROLE_VARIABLE in os.environ:
        _add_for_workers(dry_run=bool(os.environ.get(files.DRY_RUN_VARIABLE)))
    importer = Importer(script.on_import)
    importer.when_loaded("torch", optimizers.listen)
    importer.when_loaded("torch.cuda", cuda.listen)
    for name, patches in PATCHES.items():
        importer.when_loaded(name, partial(apply, patches))
    sys.meta_path.insert(0, importer)
