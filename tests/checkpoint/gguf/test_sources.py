"""Local GGUF models: files, shards and directories, their identity, and the cache of their generated files."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from specd.backends.artifacts.cache import CacheEntry
from specd.checkpoint.fingerprint import compute_sampled_digest, get_file_stamps, have_weights_changed
from specd.checkpoint.gguf import generated_files
from specd.checkpoint.gguf.file_names import find_tag
from specd.checkpoint.gguf.header import read_header
from specd.checkpoint.readers import open_tensors
from specd.checkpoint.resolver import resolve_checkpoint
from specd.config.settings import ModelSettings
from specd.daemon.http.error_responses import create_error_body
from specd.daemon.planning.plan import create_plan
from specd.errors import ModelError
from tests.cli.in_process import invoke_command, invoke_failing_command, invoke_generate_json

CONTEXT_KEY = "llama.context_length"
PLAN_SCRIPT = """
import sys
from specd.config.settings import ModelSettings
from specd.daemon.planning.plan import create_plan
create_plan(ModelSettings(target=sys.argv[1], draft=sys.argv[1], backend="cpu"))
print(sorted({"gguf", "numpy"} & sys.modules.keys()))
"""


def open_model(name):
    return resolve_checkpoint(str(name)).checkpoint


def get_context_length(name):
    return open_model(name).config["max_position_embeddings"]


def read_tensors(name):
    tensors = open_tensors(open_model(name)).list_readable_tensors()
    return {name: tensor.read_slice(*[slice(None)] * len(tensor.shape)) for name, tensor in tensors.items()}


def create_cpu_plan(target, **settings):
    return create_plan(ModelSettings(target=str(target), backend="cpu", **settings))


@pytest.mark.parametrize(
    ("file", "expected_tag"),
    [
        ("Qwen3-30B-A3B-Q4_K_M.gguf", "Q4_K_M"),
        ("llama-2-7b.Q4_K.gguf", "Q4_K"),
        ("smollm2_360m_q8_0.gguf", "Q8_0"),
        ("UD-Q4_K_XL/Model-UD-Q4_K_XL-00001-of-00002.gguf", "UD-Q4_K_XL"),
        ("IQ2_XXS/model-00001-of-00002.gguf", "IQ2_XXS"),
        ("Model-BF16.i1-IQ4_XS-imat.gguf", "IQ4_XS"),
        ("gpt-oss-20b-MXFP4_MOE.gguf", "MXFP4_MOE"),
        ("Phi-3-mini-4k-instruct-fp16.gguf", "FP16"),
        ("seq2seq.gguf", None),
    ],
)
def test_tag_is_found_in_file_name(file, expected_tag):
    assert find_tag(file) == expected_tag


def test_shards_have_the_tensors_of_the_single_file(tmp_path, write_tiny_gguf):
    expected = read_tensors(write_tiny_gguf(tmp_path / "single.gguf"))
    first_shard = write_tiny_gguf(tmp_path / "split/model.gguf", split_max_tensors=8, small_first_shard=True)
    (tmp_path / "link.gguf").symlink_to(first_shard)
    for name in (first_shard, first_shard.parent, tmp_path / "link.gguf"):
        np.testing.assert_equal(read_tensors(name), expected)
        assert create_cpu_plan(name).target.path == str(first_shard)


def test_later_misnumbered_and_missing_shards_are_rejected(tmp_path, write_tiny_gguf):
    write_tiny_gguf(tmp_path / "model.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert f"is not the first shard of its model. Provide {first.name}" in invoke_failing_command(
        "generate", "--target", second, "hi"
    )
    shutil.copyfile(second, third)
    assert f"{third} has split.no 1" in invoke_failing_command("generate", "--target", first, "hi")
    first.unlink()
    assert f"lacks its shard {first.name}" in invoke_failing_command("generate", "--target", tmp_path, "hi")
    assert f"{first} does not exist" in invoke_failing_command("generate", "--target", first, "hi")


@pytest.mark.parametrize("key", ["general.architecture", "tokenizer.ggml.pre"])
def test_unknown_architecture_and_pre_tokenizer_are_named(tmp_path, write_tiny_gguf, key):
    path = write_tiny_gguf(tmp_path / "model.gguf", changes={key: "novel"})
    error_line = invoke_failing_command("generate", "--target", path, "hi")
    assert f"Cannot load {path}: " in error_line
    assert "'novel'" in error_line


def test_directory_must_have_one_model_and_prefers_safetensors(tmp_path, write_tiny_gguf, model_copy):
    path = write_tiny_gguf(tmp_path / "library/a-Q8_0.gguf")
    for file in ("mmproj-F16.gguf", "imatrix.gguf", "config.json"):
        path.with_name(file).write_text("ignored")
    assert open_model(path.parent).path == path
    assert open_model(path.parent).config["model_type"] == "llama"
    shutil.copyfile(path, path.with_name("b.gguf"))
    with pytest.raises(ModelError, match=r"several GGUF models.*: a-Q8_0\.gguf, b\.gguf\.$"):
        open_model(path.parent)
    shutil.copy(path, model_copy)
    assert open_model(model_copy).path == model_copy


def test_generated_files_are_cached_until_the_model_or_the_code_changes(tmp_path, write_tiny_gguf, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = write_tiny_gguf(tmp_path / "model.gguf", changes={CONTEXT_KEY: 100})
    checkpoint = open_model(path)
    stamps = get_file_stamps(checkpoint)
    assert subprocess.check_output([sys.executable, "-c", PLAN_SCRIPT, path], text=True) == "[]\n"
    write_tiny_gguf(tmp_path / "other.gguf")
    assert not have_weights_changed(checkpoint, stamps)

    write_tiny_gguf(path, changes={CONTEXT_KEY: 200})
    assert have_weights_changed(checkpoint, stamps)
    assert get_context_length(path) == 200

    (archive_path,) = tmp_path.glob("specd/gguf/*")
    for old_bytes, new_bytes in [(b": 200", b": 300"), (b"config.json", b"konfig.json")]:
        archive_path.write_bytes(archive_path.read_bytes().replace(old_bytes, new_bytes))
        assert get_context_length(path) == 200
    old_content = archive_path.read_bytes()
    monkeypatch.setattr(generated_files, "_compute_code_digest", lambda: "another version")
    assert get_context_length(path) == 200
    assert archive_path.read_bytes() != old_content


def test_sampled_digest_survives_a_copy_and_covers_each_tensor(tmp_path, write_tiny_gguf):
    path = write_tiny_gguf(tmp_path / "model.gguf")
    copy_path = shutil.copyfile(path, tmp_path / "copy")
    assert compute_sampled_digest(open_model(copy_path)) == compute_sampled_digest(open_model(path))
    with copy_path.open("r+b") as file:
        file.seek(read_header(path).tensors["blk.1.ffn_up.weight"].offset + 5000)
        file.write(b"changed")
    assert compute_sampled_digest(open_model(copy_path)) != compute_sampled_digest(open_model(path))


def test_plan_keeps_quantized_weights_and_reveals_no_path(tmp_path, write_tiny_gguf):
    target = write_tiny_gguf(tmp_path / "tiny-Q8_0.gguf", split_max_tensors=12)
    float_draft = write_tiny_gguf(tmp_path / "tiny-F16.gguf", "F16")
    plan = create_cpu_plan(target, draft=str(float_draft))
    assert (plan.target.weights, plan.draft.weights, plan.model_id) == ("original", "int8", "tiny-Q8_0")
    assert create_cpu_plan(float_draft, draft=str(target)).draft.weights == "original"

    error = ModelError(f"{tmp_path}/tiny-Q8_0-00002-of-00002.gguf, {float_draft}")
    assert create_error_body(error, plan, "public")["error"]["message"] == "public, the draft model"


def test_two_files_of_one_directory_compile_to_a_directory_that_runs(tmp_path, write_tiny_gguf):
    target = write_tiny_gguf(tmp_path / "library/target.gguf", split_max_tensors=12)
    draft = write_tiny_gguf(tmp_path / "library/sha256-0123")  # as Ollama names its files
    (tmp_path / "schema.json").write_text('{"type": "string"}')  # both workers then need the tokenizer
    request = ["--max-tokens", 8, "--json-schema", tmp_path / "schema.json", "fox"]
    expected = invoke_generate_json("--target", target, "--draft", draft, *request)["token_ids"]
    listing = invoke_command("cache", "list").stdout
    assert f"{target} (" in listing
    assert f"{draft} (" in listing

    compiled = tmp_path / "compiled"
    assert invoke_command("compile", "--target", target, "--draft", draft, "--output", compiled).returncode == 0
    assert invoke_command("cache", "clear", draft).returncode == 0
    assert f"{draft} (" not in invoke_command("cache", "list").stdout
    assert invoke_command("cache", "clear", target).returncode == 0
    shutil.rmtree(target.parent)

    assert invoke_generate_json("--target", compiled, "--draft", compiled, *request)["token_ids"] == expected
    assert str(tmp_path) not in invoke_command("cache", "list").stdout  # it used the directory's artifacts


def test_cache_entry_of_a_downloaded_file_is_named_by_its_tag(tmp_path):
    path = tmp_path / "models--maker--model/snapshots/commit/Q4_K_M/tiny-q4_k_m.gguf"
    path.parent.mkdir(parents=True)
    (tmp_path / "blob").touch()
    path.symlink_to(tmp_path / "blob")
    entry = CacheEntry(tmp_path)
    entry.source_link.symlink_to(path)

    assert entry.model_name == "maker/model:Q4_K_M"
    assert all(map(entry.belongs_to, ["maker/model", "maker/model:q4_k_m@main", str(path)]))
    assert not any(map(entry.belongs_to, ["maker/model:Q4_K", "maker/other", str(path.parents[1])]))


def test_directory_with_a_link_is_the_same_model_as_the_linked_file(write_tiny_gguf, tmp_path):
    path = write_tiny_gguf(tmp_path / "model.gguf")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/link.gguf").symlink_to(path)

    assert open_model(tmp_path / "links").path == open_model(path).path
