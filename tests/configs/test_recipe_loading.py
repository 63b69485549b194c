import pytest

from duelcap import UserError
from duelcap.configs.recipes import list_recipe_names, load_recipe


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["reward.ranker=0"], "selector"),
        (["generator.guidance=0"], "copy"),
        (["reward.bleu=1"], "no term"),
        (["rl.baseline=others", "rl.samples=1"], "2 or more"),
        (["mle.epochs=0"], "start_from"),
        (["rl.rate=.nan"], "rl.rate"),
        (["generator.kind=transformer", "generator.width=100"], "multiple of 64"),
        (["batch_size"], "KEY=VALUE"),
    ],
)
def test_load_recipe_rejects_inconsistent_settings(overrides, message):
    with pytest.raises(UserError, match=message):
        load_recipe("idgan", "small", overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_recipe_file_inherits_from_base(tmp_path, encoding):
    path = tmp_path / "custom.yaml"
    path.write_bytes("base: scgan\r\nrl:\r\n  rate: 1e-5\r\nsizes:\r\n  tiny: {seed: 7}\r\n".encode(encoding))
    recipe = load_recipe(str(path), "tiny", ["reward.my.module:term=2"])
    assert (recipe.name, recipe.generator.kind, recipe.rl.rate, recipe.seed) == ("custom", "glra", 1e-5, 7)
    assert recipe.reward == {"cider": 1, "discriminator": 0.2, "my.module:term": 2}


@pytest.mark.parametrize("size", ["tiny", "small", "paper"])
def test_built_in_recipes_load_at_every_size(size):
    assert [load_recipe(name, size).name for name in list_recipe_names()] == list_recipe_names()
