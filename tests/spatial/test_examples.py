from PIL import Image

from examples import spatial_model_flic, spatial_model_on_logits


def test_it_tells_apart_joints_that_look_alike(native):
    errors = spatial_model_on_logits.main()
    assert errors["with spatial model"] < 1 < 4 < errors["network alone"]


def test_it_rejects_false_peaks_on_flic(native, real_data, tmp_path):
    picture = tmp_path / "flic.png"
    scores = spatial_model_flic.main([f"{real_data}/flic/examples.mat", "--steps=30", f"--picture={picture}"])
    assert scores["trained"][0] > scores["detector alone"][0] + 40
    assert scores["trained"][1] > 95
    assert Image.open(picture).size == (1080, 360)
