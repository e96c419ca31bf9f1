"""The Hydra app that the manual's snippets run."""

import hydra


@hydra.main(config_path=".", config_name="config", version_base=None)
def train(config):
    return (config.lr - 0.02) ** 2


if __name__ == "__main__":
    train()
