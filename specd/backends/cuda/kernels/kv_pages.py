"""The addresses of a layer's KV cache, whose shape is [page, KV head, key or value, PAGE_SIZE, head_dim]."""

import triton
import triton.language as tl

from specd.backends import page_allocator

PAGE_SIZE = tl.constexpr(page_allocator.PAGE_SIZE)


@triton.jit
def get_key_offset(page, kv_head, index, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr):
    """Return the offset of the key of token `index` of `page`. Its value is PAGE_SIZE * HEAD_DIM further."""
    return page.to(tl.int64) * (KV_HEADS * 2 * PAGE_SIZE * HEAD_DIM) + (kv_head * 2 * PAGE_SIZE + index) * HEAD_DIM
