"""Translates each of llama.cpp's architectures to transformers' config keys, tensor names and tensor layouts.

`registry.build_config` and `tensors.map_tensors` are the entry points. Only `tensors` loads NumPy.
"""
