"""Examples from folders of pictures, tables, text and chats."""

import json
import shutil
import tracemalloc

import numpy as np
import onnx
import pytest
from PIL import Image

import sardonyx as sx
from sardonyx.generation.folder import open_folder
from sardonyx.generation.tokenizer import Tokenizer
from sardonyx.training.data import read_chats, read_pictures, read_table
from sardonyx.training.data.model import outline_of
from sardonyx.training.data.pictures import PictureEncoder
from tests.generation.small_models import write_genai
from tests.support.labelled_data import picture_classifier, write_pictures, write_reviews, write_text_encoder
from tests.support.trainable import assert_same_weights, perceptron, text_model

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 45, 3), np.uint8)


def everything(examples):
    return examples.batch(np.arange(len(examples)))


@pytest.fixture
def model(tmp_path):
    onnx.save(picture_classifier(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def pixels_of(picture, model, name="a.png", **options):
    picture.save(path := model.with_name(name), **options)
    return PictureEncoder(outline_of(model)).feeds([path])["x"][0]


def test_a_folder_for_each_class(model, tmp_path):
    folder = write_pictures(tmp_path / "pictures", 4)
    (folder / "red/more").mkdir()
    (folder / ".cache").mkdir()
    Image.new("RGB", (9, 9), "red").save(folder / "red/more/no suffix", "PNG")
    for stray in ("red/notes.txt", "red/._0.png", "red/Thumbs.db", "README.md", ".cache/a.png"):
        (folder / stray).write_text("no picture")
    examples = read_pictures(folder, model)
    feeds, labels = everything(examples)
    assert examples.classes == ["blue", "green", "red"] and labels.tolist() == [0] * 4 + [1] * 4 + [2] * 5
    assert (2 - feeds["x"].mean((2, 3)).argmax(1)).tolist() == labels.tolist()
    assert "as for ImageNet" in examples.notes[0] and "left out, as no pictures or in no class: 2" in examples.notes[1]


def test_damaged_pictures_are_named_before_training(model, tmp_path):
    folder = write_pictures(tmp_path / "pictures", 2)
    (folder / "blue/empty.jpg").touch()
    (folder / "red/0.png").write_bytes((folder / "red/0.png").read_bytes()[:-80])
    with pytest.raises(sx.Error, match=r"empty.jpg.*damaged.*red.0.png.*truncated"):
        read_pictures(folder, model)


def test_splits_are_not_taken_for_classes(model, tmp_path):
    for name in ("train", "val"):
        write_pictures(tmp_path / "set" / name, 1)
    with pytest.raises(sx.Error, match="splits and not classes"):
        read_pictures(tmp_path / "set", model)


def test_rotation_colour_modes_and_transparency(model):
    picture, exif = Image.fromarray(PIXELS), Image.Exif()
    exif[0x0112] = 6
    turned = pixels_of(picture.transpose(Image.Transpose.ROTATE_90), model, exif=exif)
    np.testing.assert_array_equal(turned, pixels_of(picture, model))
    np.testing.assert_array_equal(pixels_of(picture.convert("CMYK"), model, "a.tiff"), turned)
    grey = pixels_of(Image.fromarray(PIXELS[..., 0]).convert("RGB"), model)
    np.testing.assert_array_equal(pixels_of(Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257), model), grey)
    np.testing.assert_array_equal(pixels_of(Image.fromarray(PIXELS[..., 0]).convert("P"), model, "a.gif"), grey)
    clear = pixels_of(Image.new("RGBA", (9, 9), (0, 0, 0, 0)), model)
    np.testing.assert_allclose(clear[:, 0, 0], (1 - np.array([0.485, 0.456, 0.406])) / [0.229, 0.224, 0.225], 1e-6)


def test_the_layout_and_the_type_are_the_models(tmp_path):
    onnx.save(text_model("(uint8[n, 4, 6, 1] x) => (y) { y = Identity(x) }"), path := tmp_path / "m.onnx")
    pixels = pixels_of(Image.new("RGB", (20, 9), (77, 77, 77)), path)
    assert pixels.dtype == np.uint8 and pixels.shape == (4, 6, 1) and (pixels == 77).all()


@pytest.mark.torch
@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 16}, "crop_pct": 0.875}),
        ("ViT", {"size": {"height": 16, "width": 16}}),
        ("CLIP", {"size": {"shortest_edge": 19}, "crop_size": {"height": 16, "width": 16}}),
        ("DeiT", {"size": {"height": 21, "width": 21}, "crop_size": {"height": 16, "width": 16}}),
        ("Levit", {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}),
        ("EfficientNet", {"size": {"height": 16, "width": 16}, "rescale_offset": True}),
        ("MobileViT", {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}}),
    ],
)
def test_preprocessing_is_that_of_transformers(processor, settings, tmp_path):
    transformers = pytest.importorskip("transformers", reason="the torch extra is not installed")
    judge = getattr(transformers, f"{processor}ImageProcessorPil")(**settings)
    judge.save_pretrained(tmp_path)
    onnx.save(picture_classifier(size=16), path := tmp_path / "m.onnx")
    expected = judge(Image.fromarray(PIXELS), return_tensors="np")["pixel_values"][0]
    np.testing.assert_allclose(pixels_of(Image.fromarray(PIXELS), path), expected, atol=1e-5)


def test_a_split_is_by_class_and_only_its_training_part_is_augmented(model, tmp_path):
    folder = write_pictures(tmp_path / "pictures")
    plain, _ = everything(read_pictures(folder, model))
    training, validation = read_pictures(folder, model, flip=True).split(0.2, seed=1)
    assert sorted([*training.numbers, *validation.numbers]) == list(range(30))
    assert validation.targets.tolist() == [0, 0, 1, 1, 2, 2]
    np.testing.assert_array_equal(everything(validation)[0]["x"], plain["x"][validation.numbers])
    pairs = list(zip(everything(training)[0]["x"], plain["x"][training.numbers], strict=True))
    same, mirrored = ([np.array_equal(a, b[..., ::step]) for a, b in pairs] for step in (1, -1))
    assert any(same) and any(mirrored) and all(np.logical_or(same, mirrored))


def test_a_resumed_epoch_is_augmented_as_an_unbroken_one(model, tmp_path):
    examples = read_pictures(write_pictures(tmp_path / "pictures", 4), model, flip=True, crop=True)
    whole, broken = (sx.Trainer(sx.with_new_head(model, examples.classes), device="reference") for _ in range(2))
    whole.fit(examples, batch_size=4)

    class Stop:
        def on_step(self, trainer, loss):
            trainer.stop()

    broken.fit(examples, batch_size=4, callbacks=[Stop()])
    assert broken.steps == 1
    broken.fit(examples, batch_size=4)
    assert_same_weights(broken.weights, whole.weights)


def test_text_goes_through_the_tokenizer_beside_the_model(tmp_path):
    folder = write_text_encoder(tmp_path / "encoder")
    (path := tmp_path / "a.csv").write_text("n;Review;Label\n1;the film was the great film;10\n2;bad film;9.0\n")
    examples = read_table(path, folder)
    feeds, labels = everything(examples)
    assert feeds["input_ids"].tolist() == [[2, 8, 9, 10, 8, 5, 9, 3], [2, 6, 9, 3, 0, 0, 0, 0]]
    assert feeds["attention_mask"].sum(1).tolist() == [8, 4]
    assert (examples.classes, labels.tolist()) == (["9", "10"], [1, 0])
    cut = read_table(path, folder / "onnx/model.onnx", "label", columns=["n", "review"], max_length=6)
    assert everything(cut)[0]["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1]] * 2
    assert cut.notes == ["texts cut to 6 tokens: 1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\ngood,a\nbad,\n", "line 3: column 'label' has no label"),
        ("text,label\ngood,a\n,b\n", "line 3: column 'text' has no text"),
        ("text,stars\ngood,a\n", "say with --target"),
        ("first,second,label\ngood,bad,a\n", "say with --column"),
        ("text,label\n" + "".join(f"good,{index}.5\n" for index in range(30)), "hardly classes"),
    ],
)
def test_a_bad_table_of_text(content, message, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(sx.Error, match=message):
        read_table(tmp_path / "a.csv", write_text_encoder(tmp_path / "encoder"))


@pytest.mark.parametrize(
    ("spellings", "classes", "labels"),
    [
        (["yes", "no", "No", "YES.", "yes", "no"], ["no", "yes"], [1, 0, 0, 1, 1, 0]),
        (["aa", "Aa", "AA"], ["AA", "Aa", "aa"], [2, 1, 0]),
    ],
)
def test_spellings_of_one_class(spellings, classes, labels, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"film,{each}\n" for each in spellings))
    examples = read_table(tmp_path / "a.csv", write_text_encoder(tmp_path / "encoder"))
    assert (examples.classes, examples.targets.tolist()) == (classes, labels)


def test_folders_that_are_numbers_are_sorted_by_value(model, tmp_path):
    folder = write_pictures(tmp_path / "pictures", 1)
    for old, new in (("red", "2"), ("green", "10"), ("blue", "1")):
        (folder / old).rename(folder / new)
    examples = read_pictures(folder, model)
    feeds, labels = everything(examples)
    assert examples.classes == ["1", "2", "10"] and labels.tolist() == [0, 1, 2]
    assert feeds["x"].mean((2, 3)).argmax(1).tolist() == [2, 0, 1]


@pytest.mark.parametrize("classes", [3, ["Red", "Blue", "Green"]])
def test_the_trainer_keeps_labels_and_names_together(classes, model, tmp_path):
    """The head's order is not the data's, and the validation data lacks a class."""
    (tmp_path / "preprocessor_config.json").write_text('{"size": 8, "image_mean": 0.25}')
    training = read_pictures(write_pictures(tmp_path / "pictures", 4), model)
    shutil.rmtree(write_pictures(tmp_path / "more", 2) / "blue")
    trainer = sx.Trainer(sx.with_new_head(model, classes), optimizer=sx.optim.Adam(0.05), device="reference")
    history = trainer.fit(training, epochs=15, validation=read_pictures(tmp_path / "more", model))
    assert history.validation_accuracy[-1] == 1
    trainer.export(result := tmp_path / "out.onnx")
    metadata = {key: json.loads(value) for key, value in sx.Evaluator(result).metadata.items()}
    predicted = [metadata["sardonyx.classes"][each] for each in trainer.predict(everything(training)[0]).argmax(1)]
    assert [name.lower() for name in predicted] == ["blue"] * 4 + ["green"] * 4 + ["red"] * 4
    assert metadata["sardonyx.preprocessing"]["mean"] == [0.25] * 3


def test_classes_that_the_model_lacks_are_refused(model, tmp_path):
    trainer = sx.Trainer(sx.with_new_head(model, ["cat", "dog", "red"]), device="reference")
    with pytest.raises(sx.Error, match=r"the data has the classes \['blue', 'green', 'red'\], but the model has"):
        trainer.fit(read_pictures(write_pictures(tmp_path / "pictures", 1), model))


def test_a_table_of_numbers(tmp_path):
    onnx.save(perceptron(), model := tmp_path / "m.onnx")
    (path := tmp_path / "a.csv").write_text("id,a,b,price,c,d,e\n7,1,2,0.5,3,4,5\n")
    examples = read_table(path, model, "price", drop=["id"], is_regression=True)
    feeds, targets = everything(examples)
    assert (feeds["x"].tolist(), targets.tolist()) == ([[1, 2, 3, 4, 5]], [0.5])
    assert examples.preprocessing.columns == tuple("abcde")
    path.write_text(path.read_text() + "8,1,2,0.5,3,,5\n")
    with pytest.raises(sx.Error, match="line 3: column 'd' has no finite number"):
        read_table(path, model, "price", drop=["id"])


def test_the_rows_stay_on_the_disk(tmp_path):
    folder, path = write_text_encoder(tmp_path / "encoder"), write_reviews(tmp_path / "a.csv")
    read_table(path, folder)
    path.write_text("text,label\n" + f"{'film ' * 100},a\n" * 3000)
    tracemalloc.start()
    try:
        examples = read_table(path, folder)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(examples) == 3000 and held < path.stat().st_size / 5


def chats_in(tmp_path, *rows, **options):
    (path := tmp_path / "chats.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return read_chats(path, write_genai(tmp_path / "model"), **options)


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("row", "learned"),
    [
        ({"messages": turns("a", "b", "c", "de")}, "b$de$"),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, "b$"),
        ({"Prompt": "a", "Completion": "bc"}, "bc$"),
        ({"prompt": turns("a"), "completion": turns("a", "b")[1:]}, "b$"),
        ({"text": "abc"}, "bc$"),
    ],
)
def test_the_loss_is_on_the_answers(row, learned, tmp_path):
    feeds, labels = everything(chats_in(tmp_path, row))
    tokenizer = Tokenizer(folder := open_folder(tmp_path / "model"))
    kept = labels[labels != -100]
    assert kept.tolist() == feeds["input_ids"][labels != -100].tolist()
    assert "".join("$" if token in folder.stop_tokens else tokenizer.decode([token]) for token in kept) == learned


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": turns("a")}, "line 2: it has no answer"),
        ({"messages": [{"role": "bot", "content": "a"}]}, "line 2: message 1 has the role 'bot'"),
        ({"messages": [{"role": "user"}]}, "line 2: message 1 must be a dict"),
        ({"messages": "hello"}, "line 2: it has no text"),
        ({"messages": turns("a" * 30, "b")}, "line 2: its first answer starts after .* raise --max-length"),
    ],
)
def test_a_bad_chat_is_named(row, message, tmp_path):
    with pytest.raises(sx.Error, match=message):
        chats_in(tmp_path, {"messages": turns("a", "b")}, row, max_length=30)
