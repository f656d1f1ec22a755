"""Cached artifacts are built once, are never used when stale or damaged, and can be removed."""

import os
import shutil

import numpy as np
import pytest
from filelock import FileLock

from specd.backends.artifacts.cache import CacheEntry
from specd.backends.cpu.compiler import KERNEL_DIRECTORY
from specd.draft_proc.kernels.loader import get_library_path, load_kernels
from tests.support.command import generate_json, get_error_line, run_command
from tests.support.models import AUTO_WEIGHTS, compute_logits, flip_bit, get_packed_weight_mtimes
from tests.support.serving import start_daemon

TOKEN_IDS = [5, 6, 7]
REQUEST_ARGUMENTS = ["--max-tokens", 8, "the fox"]


def test_weights_are_packed_once_and_model_directory_is_unchanged(model_copy, backend_factory):
    initial_mtimes = get_packed_weight_mtimes(model_copy)
    model_files = sorted(model_copy.iterdir())

    backend_factory(model_copy)
    mtimes = get_packed_weight_mtimes(model_copy)
    backend_factory(model_copy)

    assert len(mtimes.keys() - initial_mtimes.keys()) == 1
    assert get_packed_weight_mtimes(model_copy) == mtimes
    assert sorted(model_copy.iterdir()) == model_files


def test_overwritten_weights_replace_their_cache_entry(model_copy, unrelated_model, backend_factory):
    backend_factory(model_copy)
    entry_count = len(get_packed_weight_mtimes(model_copy))

    shutil.copytree(unrelated_model, model_copy, dirs_exist_ok=True)
    logits = compute_logits(backend_factory(model_copy), TOKEN_IDS)

    assert len(get_packed_weight_mtimes(model_copy)) == entry_count
    assert np.array_equal(logits, compute_logits(backend_factory(unrelated_model), TOKEN_IDS))


def test_cache_entry_of_deleted_model_is_removed(model_copy, backend_factory):
    initial_mtimes = get_packed_weight_mtimes(model_copy)
    backend_factory(model_copy)
    (packed_path,) = get_packed_weight_mtimes(model_copy).keys() - initial_mtimes.keys()

    backend_factory(model_copy.rename(model_copy.with_name("moved")))

    assert not packed_path.exists()


def truncate_file(path):
    os.truncate(path, 100)


@pytest.mark.parametrize("damage_file", [flip_bit, truncate_file, os.unlink])
@pytest.mark.parametrize("file_name", ["weights.bin", "index.json"])
def test_damaged_cache_entry_is_rebuilt(model_copy, backend_factory, file_name, damage_file, caplog):
    backend_factory(model_copy)
    (packed_path,) = get_packed_weight_mtimes(model_copy)
    path = packed_path.with_name(file_name)
    original_content = path.read_bytes()

    damage_file(path)
    backend_factory(model_copy)

    assert path.read_bytes() == original_content
    assert "its cache entry is damaged" in caplog.text


@pytest.fixture
def private_cache_env(tiny_model, backend_factory, tmp_path):
    """The environment for a cache in `tmp_path`. It has a copy of the kernels, which are slow to compile."""
    backend_factory(tiny_model)
    load_kernels()
    for directory in (KERNEL_DIRECTORY, get_library_path().parent):
        ignore_locks = shutil.ignore_patterns("*.lock")  # another test process may be compiling kernels
        shutil.copytree(directory, tmp_path / "specd/kernels" / directory.name, ignore=ignore_locks)
    return {"XDG_CACHE_HOME": tmp_path}


def test_damaged_kernels_are_recompiled(tiny_model, daemon, private_cache_env, tmp_path):
    damaged_paths = list(tmp_path.rglob("*.thread_pool.*.kernel"))
    flipped_path, truncated_path = damaged_paths
    flip_bit(flipped_path)
    truncated_path.write_bytes(truncated_path.read_bytes()[:-100])
    damaged_contents = {path.read_bytes() for path in damaged_paths}

    result = generate_json("--target", tiny_model, *REQUEST_ARGUMENTS, env=private_cache_env)

    assert result["text"] == daemon.client.generate("the fox", max_tokens=8).text
    assert damaged_contents.isdisjoint(path.read_bytes() for path in damaged_paths)


@pytest.fixture
def uncompiled_lookup_env(private_cache_env, tmp_path):
    """`private_cache_env` without lookup's kernels. Their compiler is a mock, which reads them from the usual cache."""
    (tmp_path / "sitecustomize.py").write_text(f"""
import pathlib, sys, types
def compile_functions(entry_points):
    from specd.backends.jit.object_code import read_object_code
    return read_object_code(pathlib.Path({str(get_library_path())!r}))
sys.modules["specd.backends.jit.numba_library"] = types.SimpleNamespace(compile_functions=compile_functions)
""")
    shutil.rmtree(tmp_path / "specd/kernels" / get_library_path().parent.name)
    return private_cache_env | {"PYTHONPATH": tmp_path}


def test_compile_command_builds_lookup_unless_there_is_no_draft(tiny_model, uncompiled_lookup_env, tmp_path):
    def run_compile(*flags):
        return run_command("compile", "--target", tiny_model, *flags, env=uncompiled_lookup_env)

    assert run_compile("--draft", "none").returncode == 0
    assert "since the kernels of n-gram lookup are not in the cache" in run_compile("--dry-run").stdout
    assert "compiling n-gram lookup" in run_compile().stderr
    (library_path,) = tmp_path.rglob(get_library_path().name)
    assert library_path.read_bytes() == get_library_path().read_bytes()


def test_user_is_warned_if_lookup_cannot_be_cached(tiny_model, uncompiled_lookup_env, tmp_path):
    (tmp_path / "specd/kernels" / get_library_path().parent.name).touch()
    completed = run_command("generate", "--target", tiny_model, *REQUEST_ARGUMENTS, env=uncompiled_lookup_env)
    assert completed.returncode == 0
    assert "each start compiles n-gram lookup" in completed.stderr


def test_output_of_killed_packing_is_unused_and_removed(tiny_model, private_cache_env, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os\nos.fsync = lambda descriptor: os.kill(os.getpid(), 9)")
    killing_env = private_cache_env | {"PYTHONPATH": tmp_path}

    assert "killed by SIGKILL" in get_error_line("--target", tiny_model, *REQUEST_ARGUMENTS, env=killing_env)
    assert list(tmp_path.rglob("*.partial/*/weights.bin"))
    assert f"{tiny_model} (incomplete)" in run_command("cache", env=private_cache_env).stdout

    assert generate_json("--target", tiny_model, *REQUEST_ARGUMENTS, env=private_cache_env)["token_ids"]
    assert not list(tmp_path.rglob("*.partial"))


def test_cache_is_listed_and_cleared_while_daemon_runs(tiny_model, unrelated_model, private_cache_env, tmp_path):
    def run_cache_command(*arguments, **options):
        return run_command("cache", *arguments, env=private_cache_env, **options)

    download_directory = tmp_path / "specd/huggingface"  # the system service's
    download_directory.mkdir()
    with start_daemon("--target", tiny_model, "--draft", unrelated_model, env=private_cache_env) as daemon:
        expected_text = daemon.client.generate("fox", max_tokens=9).text
        listing = run_cache_command("list").stdout
        assert f"{tiny_model} (backend cpu, weights {AUTO_WEIGHTS})" in listing
        assert f"{unrelated_model} (backend cpu, weights int8)" in listing

        assert run_cache_command("clear", unrelated_model.name, cwd=unrelated_model.parent).returncode == 0
        assert str(unrelated_model) not in run_cache_command("list").stdout
        assert "has no entry for" in get_error_line("clear", unrelated_model, name="cache", env=private_cache_env)

        (build_directory,) = tmp_path.glob("specd/compiled/*/built")
        with FileLock(build_directory.parent.with_suffix(".lock")):
            assert "so it was kept" in run_cache_command("clear").stderr
            assert build_directory.exists()

        assert run_cache_command("clear").returncode == 0
        assert [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"] == []
        assert download_directory.exists()
        assert daemon.client.generate("fox", max_tokens=9).text == expected_text


def test_unremovable_stale_entry_does_not_block_other_models(tiny_model, private_cache_env, tmp_path):
    entry_directory = tmp_path / "elsewhere"
    entry_directory.mkdir()
    (entry_directory / "source").symlink_to("source")
    (tmp_path / "specd/compiled").mkdir()
    (tmp_path / "specd/compiled/stale").symlink_to(entry_directory)  # rmtree rejects a symbolic link

    assert generate_json("--target", tiny_model, *REQUEST_ARGUMENTS, env=private_cache_env)["token_ids"]
    assert "(incomplete)" in run_command("cache", env=private_cache_env).stdout
    assert "compiled/stale: " in get_error_line("clear", name="cache", env=private_cache_env)


def test_entry_that_is_removed_during_link_resolution_counts_as_orphaned(tmp_path, monkeypatch):
    entry = CacheEntry(tmp_path)
    entry.source_link.symlink_to(tmp_path.parent)
    read_link = os.readlink

    def remove_and_read_link(path):
        entry.source_link.unlink(missing_ok=True)
        return read_link(path)

    monkeypatch.setattr(os, "readlink", remove_and_read_link)
    assert not entry.source_path.exists()
