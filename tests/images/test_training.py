import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.io import loadmat, savemat

import fastpose
from fastpose.cli import main
from fastpose.training.images.recipe import ImageRecipe
from fastpose.training.images.stages import JointStage
from tests.images.conftest import TINY

SHORT = {"detector_steps": 2, "spatial_steps": 2, "joint_steps": 3, **TINY}


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_three_stages_learn_and_are_each_scored(trained, lsp):
    scores = fastpose.evaluate(trained.folder, lsp)
    assert [stage["stage"] for stage in trained.training["stages"]] == ["detector", "spatial", "joint"]
    assert (scores.people, scores.seen_people, scores.boxes) == (24, 0, "image")
    assert scores.pck == scores.stages["jointly trained"].pck > 80
    assert {"detector alone", "with spatial model", "jointly trained, torso from the labels"} < set(
        scores.stages
    )


def test_the_detector_is_frozen_under_the_spatial_stage_and_learns_in_the_joint_one(trained, lsp, tmp_path):
    steps = {"detector_steps": 0, "spatial_steps": 2, "joint_steps": 2}
    run = fastpose.train(lsp, "tompson", tmp_path, init=trained.folder, **steps, **TINY)
    parent, before, after = trained.weights(), load_file(tmp_path / "before-joint.safetensors"), run.weights()
    names = [name for name in parent if name.startswith("detector.")]
    assert_same([before[name] for name in names], [parent[name] for name in names])
    assert not any(torch.equal(before[name], after[name]) for name in (names[0], "spatial.weight"))


def test_a_resumed_run_ends_like_an_unbroken_one_that_had_other_test_labels(lsp, tmp_path, monkeypatch):
    other = shutil.copytree(lsp, tmp_path / "other")
    labels = loadmat(lsp / "joints.mat")["joints"]
    labels[:2, :, 24:] *= 3
    savemat(other / "joints.mat", {"joints": labels})
    whole, forward, calls = (
        fastpose.train(other, "tompson", tmp_path / "whole", **SHORT),
        JointStage.forward,
        [],
    )

    def interrupted(stage, step):
        calls.append(step)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return forward(stage, step)

    monkeypatch.setattr(JointStage, "forward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fastpose.train(lsp, "tompson", tmp_path / "broken", checkpoint_seconds=0, **SHORT)
    resumed = fastpose.train(lsp, "tompson", tmp_path / "broken", resume=True, progress=False, device="cpu")
    assert len(calls) == 4
    assert_same(resumed.weights(), whole.weights())
    assert_same(*(load_file(run.folder / "before-joint.safetensors") for run in (resumed, whole)))


def test_the_paper_s_recipe_learns(lsp, tmp_path):
    recipe = ImageRecipe(preset="paper")
    assert (recipe.size, recipe.height, recipe.width, recipe.loss) == ("paper", 240, 360, "mse")
    options = {"preset": "paper", "size": "narrow", "sigma": 1, **SHORT, "detector_steps": 100}
    scores = fastpose.evaluate(fastpose.train(lsp, "tompson", tmp_path, **options).folder, lsp)
    assert min(scores.pck, scores.stages["detector alone"].pck) > 50


def timm_folder(folder):
    import timm

    options = {"layers": [1, 1, 1, 1], "channels": [8, 8, 16, 16]}
    weights = timm.create_model("resnet18", **options).state_dict()
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    config = {"architecture": "resnet18", "model_args": options, "pretrained_cfg": {"mean": [0.5] * 3}}
    (folder / "config.json").write_text(json.dumps(config))
    return "conv1.weight", weights["conv1.weight"]


def transformers_folder(folder):
    from transformers import Dinov2Config, Dinov2Model

    model = Dinov2Model(
        Dinov2Config(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=28)
    )
    model.save_pretrained(folder)
    return "embeddings.cls_token", model.embeddings.cls_token.detach()


@pytest.mark.parametrize("write", [timm_folder, transformers_folder])
def test_a_backbone_starts_from_its_weights_and_is_not_needed_again(write, lsp, tmp_path):
    name, weight = write(folder := tmp_path / "backbone")
    run = fastpose.train(lsp, "detector", tmp_path / "run", backbone=folder, steps=2, **TINY)
    (learned,) = (
        value
        for key, value in run.weights().items()
        if key.startswith("detector.trunk") and value.shape == weight.shape and key.endswith(name)
    )
    assert 0 < (learned - weight).abs().max() < 0.005
    shutil.rmtree(folder)
    scores = fastpose.evaluate(run.folder, lsp)
    assert scores.backbone == str(folder) and list(scores.stages) == ["detector alone"]


def test_fine_tuning_on_other_joints_with_boxes(trained, real_data, tmp_path, capsys):
    words = ["--model", "tompson", "--init", trained.folder, "--steps", 1, "--batch", 4, "--no-progress"]
    assert main(["train", real_data / "coco", "--out", tmp_path, *words]) == 0
    assert main(["evaluate", tmp_path, real_data / "coco"]) == 0
    printed = capsys.readouterr().out
    assert "cropped by their labels" in printed and "this is not a test score" in printed
    assert fastpose.load(tmp_path).predict(np.zeros((1, 9, 9, 3), np.uint8)).joints.shape == (1, 17, 2)


def test_mistakes_are_one_line_and_leave_no_run(lsp, trained, tmp_path, refused):
    cases = {
        "--window is for models of depth": ["tompson", "--window", 5],
        "--backbone is for models of images": ["cnn", "--backbone", "x"],
        "region does not apply": ["tompson", "--region", "1,2"],
        "loss must be one of softmax, mse": ["tompson", "--loss", "l1"],
        "multiples of 8": ["detector", "--height", 100],
        "needs --model tompson": ["detector", "--torso"],
        "give --init": ["tompson", "--detector-steps", 0],
        "no steps are left": ["tompson", "--spatial-steps", 0, "--joint-steps", 0],
        "another network": ["tompson", "--init", trained.folder, "--loss", "mse"],
        "takes images, not depth": ["cnn", "--init", trained.folder],
        "not a timm or transformers backbone": ["detector", "--backbone", lsp],
    }
    for complaint, words in cases.items():
        assert complaint in refused("train", lsp, "--out", tmp_path / "run", "--model", *words)
    assert not (tmp_path / "run").exists()
    assert "already holds a run" in refused("train", lsp, "--out", trained.folder, "--model", "detector")
