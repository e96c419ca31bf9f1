"""The catalogue of bundled models, which maps each name to a class that takes the size."""

from collections.abc import Callable

from tensorshare.workloads import llms, models, probe_models

MODELS: dict[str, Callable[[int], models.Model]] = {
    "cnn": models.Cnn,
    "resnet": models.ResNet,
    "transformer": models.Transformer,
    "lstm": models.Lstm,
    "embedding": models.Embedding,
    "gan": models.Gan,
    "vae": models.Vae,
    "gnn": models.Gnn,
    "mlp": models.Mlp,
    "loader": models.Loader,
    "gpt": llms.Gpt,
    "lora": llms.Lora,
    "probe-light": probe_models.Light,
    "probe-medium": probe_models.Medium,
    "probe-heavy": probe_models.Heavy,
}
